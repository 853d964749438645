"""Any model of transformers, run a sequence at a time with the cache that it makes itself."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.models.base import Runner
from tokenlane.engine.models.cache_spec import CacheSpec, Capacity, FixedState, KeysAndValues
from tokenlane.engine.models.probe import PROBE_TOKENS, agree, probe_tokens
from tokenlane.engine.models.rope import switch_length
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.worker.notes import StartupNotes
from tokenlane.pipeline.errors import ConfigError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_STATE_NAMES = ("conv_states", "recurrent_states")


def cache_of(output: Any) -> dict[str, Any]:
    """The cache in a model's output, as the argument that passes it back in."""
    return next(({n: output[n]} for n in _CACHE_NAMES if output.get(n) is not None), {})


def layers_of(cache: dict[str, Any]) -> Sequence[Any]:
    """Of what `cache_of` gives. Empty for a cache that is not in layers."""
    return getattr(next(iter(cache.values()), None), "layers", None) or ()


class OwnCacheRunner(Runner):
    """Like `generate`: the prompt in one call, then single tokens.

    Recurrent layers are often silently wrong when given several tokens on top of a cache.
    """

    description = "transformers with the model's own cache, one sequence at a time"

    def __init__(self, model: Any, notes: StartupNotes) -> None:
        self._model = model
        self._config = model.config.get_text_config()
        self._accepted = inspect.signature(model.forward).parameters.keys()
        self._switch_length = switch_length(self._config)
        self._caches: dict[int, dict[str, Any]] = {}
        self._use_cache = True
        self._states: list[FixedState] = []
        if not self._steps_are_exact():
            self._use_cache = False
            if not self._steps_are_exact():
                hint = "" if model.dtype == torch.float32 else ", or it needs `dtype: float32`"
                raise ConfigError(f"not a causal language model: its tokens see later ones{hint}")
            self.description = "transformers with no cache"
            notes.fall_back("model_cache", "no cache, since the model's own is not exact")
        self.cache_spec = CacheSpec(
            (*self._estimate_keys_and_values(), *self._states),
            chunks_prompts=False,
            shares_prefixes=False,
            rolls_back=False,
            overlaps=False,
        )

    def allocate_cache(self, capacity: Capacity) -> None:
        """The model allocates as it goes."""

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        return torch.cat([self._run(chunk) for chunk in chunks])

    def release(self, sequence_id: int) -> None:
        self._caches.pop(sequence_id, None)

    def _estimate_keys_and_values(self) -> list[KeysAndValues]:
        """As if every layer had full attention. The blocks only account for this memory."""
        config, sizes = self._config, []
        for index in range(int(config.num_hidden_layers)):
            own = (
                config.per_layer_config[index] if getattr(config, "is_heterogeneous", 0) else config
            )
            heads = getattr(own, "num_attention_heads", None) or 1
            kv_heads = getattr(own, "num_key_value_heads", None) or heads
            head_size = getattr(own, "head_dim", None) or own.hidden_size // heads
            sizes.append(2 * kv_heads * head_size * self._model.dtype.itemsize)
        return list(map(KeysAndValues, sizes))

    def _run(self, chunk: Chunk) -> Tensor:
        cache = self._caches.pop(chunk.sequence_id, {})
        if chunk.start == self._switch_length:
            cache = {}  # Its keys were rotated with the short frequencies.
        start, device = chunk.start if cache else 0, self._model.device
        optional = {
            "position_ids": torch.arange(start, chunk.end, device=device)[None],
            "logits_to_keep": chunk.logit_rows,
        }
        output = self._model(
            input_ids=torch.tensor([chunk.history[start : chunk.end]], device=device),
            use_cache=self._use_cache,
            **cache,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        if self._use_cache:
            self._caches[chunk.sequence_id] = cache_of(output)
        logits: Tensor = output.logits[0, -chunk.logit_rows :]
        return logits

    def _steps_are_exact(self) -> bool:
        tokens, prompt = probe_tokens(self._config), PROBE_TOKENS - 3
        chunks = [Chunk(0, tokens, 0, prompt, (), 1)]
        chunks += [
            Chunk(0, tokens, end - 1, end, (), 1) for end in range(prompt + 1, len(tokens) + 1)
        ]
        try:
            stepwise = self.forward(chunks)
            self._states = _fixed_states(self._caches.get(0, {}))
        except Exception:
            return False
        finally:
            self.release(0)
        whole = self._model(input_ids=torch.tensor([tokens], device=self._model.device)).logits
        return agree(stepwise, whole[0, prompt - 1 :], self._model.dtype)


def _fixed_states(cache: dict[str, Any]) -> list[FixedState]:
    """What the layers of one sequence's cache hold beside keys and values."""
    layers = layers_of(cache)
    sizes = (sum(_bytes(getattr(layer, name, None)) for name in _STATE_NAMES) for layer in layers)
    return [FixedState(size) for size in sizes if size]


def _bytes(held: Any) -> int:
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return held.nbytes if isinstance(held, Tensor) else 0
