"""A model of transformers with its attention replaced by ours, where that is exact."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tokenlane.engine.backends.base import Backend
from tokenlane.engine.backends.operands import AttentionSpec, LayerCache
from tokenlane.engine.models.base import Runner, UnsupportedModel
from tokenlane.engine.models.cache_spec import CacheSpec, Capacity, KeysAndValues
from tokenlane.engine.models.own_cache import cache_of, layers_of
from tokenlane.engine.models.probe import PROBE_TOKENS, agree, probe_tokens
from tokenlane.engine.models.rope import switch_length
from tokenlane.engine.scheduling.batch import Batch, Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import blocks_for

_IMPLEMENTATION = "tokenlane"
_DISCOVERY = "tokenlane_discovery"  # the same, but given a `_Mask`


@dataclass(frozen=True)
class _Mask:
    """Stands in for the mask that the model would build. Some have their window only there."""

    window: int | None


class PagedRunner(Runner):
    """Raises `UnsupportedModel`, with the model left as it was, unless a trial agrees with it."""

    description = "transformers with paged attention"

    def __init__(self, model: Any, backend: Backend) -> None:
        """`model` should use eager attention, the reference for soft caps and sinks."""
        self._model, self._backend = model, backend
        self._config = config = model.config.get_text_config()
        if not model._supports_attention_backend:
            raise UnsupportedModel("its attention cannot be replaced")
        if switch_length(config) is not None:
            raise UnsupportedModel("its RoPE changes with the length of the sequence")
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise UnsupportedModel(f"it has layers of the kind {', '.join(sorted(others))}")
        self._specs: list[AttentionSpec] = []
        self._caches: list[LayerCache] = []
        own_attention = config._attn_implementation
        try:
            self._try_out()
        except Exception as error:
            self._use(own_attention)
            if isinstance(error, UnsupportedModel):
                raise
            raise UnsupportedModel(f"it fails with our attention ({error!r})") from error
        self.cache_spec = CacheSpec(
            tuple(KeysAndValues(backend.cache_bytes_per_token(x), x.window) for x in self._specs)
        )

    def allocate_cache(self, capacity: Capacity) -> None:
        self._caches = [
            self._backend.allocate_cache(spec, capacity.blocks_of(spec.window))
            for spec in self._specs
        ]

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = self._backend.stage(chunks)
        # By the order of the calls, since a layer may attend twice or reuse another's keys.
        caches = iter(self._caches)
        return self._call(batch, lambda _, q, k, v, **__: self._attend(batch, caches, q, k, v))

    def _use(self, attention: str) -> None:
        """In the language model only: a vision tower keeps its own."""
        alone = self._config is self._model.config
        self._model.set_attn_implementation(attention if alone else {"text_config": attention})

    def _call(self, batch: Batch, attend: Any) -> Tensor:
        # With no rows to keep, some models would compute logits for all of them.
        rows = batch.logit_rows if len(batch.logit_rows) else batch.logit_rows.new_zeros(1)
        inputs = {"input_ids": batch.token_ids[None]}
        if images := list(batch.image_features()):
            ids = batch.token_ids.clamp(max=self._config.vocab_size - 1)
            inputs = {"inputs_embeds": self._model.get_input_embeddings()(ids)[None]}
            for image_rows, features in images:
                inputs["inputs_embeds"][0, image_rows] = features[0]
        logits: Tensor = self._model(
            **inputs,
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=rows,
            tokenlane_attend=attend,
        ).logits
        return logits[0, : len(batch.logit_rows)]

    def _attend(self, batch: Batch, caches: Iterator[LayerCache], *qkv: Tensor) -> Tensor:
        """[1, heads, tokens, size] each, to [1, tokens, heads, value size]."""
        cache, (_, heads, tokens, _) = next(caches), qkv[0].shape
        q, k, v = (
            x[0].transpose(0, 1).flatten(1).to(self._backend.dtype).contiguous() for x in qkv
        )
        out = q.new_empty(tokens, heads * cache.spec.value_size)
        self._backend.record(lambda ops: ops.attend(q, k, v, cache, out))(tokens, batch)
        return out.view(1, tokens, heads, -1).to(qkv[2].dtype)

    def _try_out(self) -> None:
        """Find the attention layers, then check two interleaved sequences against the model."""
        device, half = self._backend.device, PROBE_TOKENS // 2
        texts = [probe_tokens(self._config, seed) for seed in range(2)]
        reference = self._model(input_ids=torch.tensor(texts, device=device), use_cache=True)
        self._windows = _windows(cache_of(reference))

        AttentionInterface.register(_IMPLEMENTATION, _attention)
        AttentionInterface.register(_DISCOVERY, _attention)
        AttentionMaskInterface.register(_DISCOVERY, lambda local_size=None, **_: _Mask(local_size))
        self._use(_DISCOVERY)
        self._call(PackedBatch.pack([Chunk(0, texts[0], 0, 2, [0], 1)], device), self._discover)
        if not self._specs:
            raise UnsupportedModel("none of its layers uses our attention")
        self._use(_IMPLEMENTATION)

        blocks = blocks_for(PROBE_TOKENS)
        self.allocate_cache(Capacity(2 * blocks))
        tables = (range(blocks), range(blocks, 2 * blocks))
        for start in (0, half):
            chunks = [
                Chunk(i, text, start, start + half, tables[i], half, index=i)
                for i, text in enumerate(texts)
            ]
            logits = self.forward(chunks)
            expected = reference.logits[:, start : start + half].flatten(0, 1)
            if not agree(logits, expected, self._model.dtype):
                raise UnsupportedModel("its results differ with our attention")

    def _discover(self, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        options.pop("position_ids", None)
        sinks = options.pop("s_aux", None)
        if extra := [name for name, value in options.items() if isinstance(value, Tensor)]:
            raise UnsupportedModel(f"its attention takes `{extra[0]}`")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise UnsupportedModel("its attention is not causal")
        window = options["mask"].window
        if self._windows.get(module.layer_idx, window) != window:
            raise UnsupportedModel("its mask and its cache disagree about the sliding window")
        spec = AttentionSpec(
            kv_heads=k.shape[1],
            key_size=k.shape[3],
            value_size=v.shape[3],
            scale=options.get("scaling") or q.shape[3] ** -0.5,
            window=window,
            soft_cap=options.get("softcap"),
            sinks=None if sinks is None else sinks.detach().float().contiguous(),
        )
        self._specs.append(spec)
        return v.new_zeros(1, q.shape[2], q.shape[1], spec.value_size)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    attend = options.pop("tokenlane_attend")
    return attend(module, query, key, value, mask=attention_mask, **options), None


def _windows(cache: dict[str, Any]) -> dict[int, int | None]:
    """Each layer's window. Any state beside keys and values marks a hybrid, whatever it claims."""
    layers = layers_of(cache)
    if not layers or any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers):
        raise UnsupportedModel("it keeps state beside attention's keys and values")
    return {index: getattr(layer, "sliding_window", None) for index, layer in enumerate(layers)}
