"""The fast path: the Llama family, written in the backends' operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenlane.engine.backends.base import AttentionSpec, Backend, Operations, Weights
from tokenlane.engine.models.base import Runner, Unsuited
from tokenlane.engine.models.rope import frequencies, grid_axes
from tokenlane.engine.scheduling.batch import Batch, Chunk
from tokenlane.engine.scheduling.scheduler import Budget
from tokenlane.engine.vision.worker.placed import grid_offsets
from tokenlane.engine.weights.checkpoint import Checkpoint
from tokenlane.engine.weights.random import RandomCheckpoint
from tokenlane.engine.weights.validation import check_unused, quantization_of

# The Qwen-VL language models differ only in their positions.
_GRID_FAMILY = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
FAMILY = ("llama", "mistral", "qwen2", "qwen3", "smollm3", *_GRID_FAMILY)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Layer:
    attention_norm: Tensor
    qkv: Weights
    head_norms: tuple[Tensor, ...]  # for queries and keys, or none
    rotary: bool
    attention: AttentionSpec
    output: Weights
    mlp_norm: Tensor
    gate_up: Weights
    down: Weights


class LlamaRunner(Runner):
    description = "the Llama fast path"

    def __init__(
        self,
        whole_config: Any,
        checkpoint: Checkpoint | RandomCheckpoint,
        backend: Backend,
        budget: Budget,
    ) -> None:
        config = whole_config.get_text_config()
        self._prefix, head = _find_names(whole_config, checkpoint)
        # Qwen3-VL adds image features after each of its first layers.
        self._deep_layers = len(
            getattr(getattr(whole_config, "vision_config", None), "deepstack_visual_indexes", ())
        )
        if self._deep_layers >= config.num_hidden_layers:
            raise Unsuited("it adds image features after its last layer")
        self._config, self._checkpoint, self._backend = config, checkpoint, backend
        heads, hidden = config.num_attention_heads, config.hidden_size
        self._head_size = getattr(config, "head_dim", None) or hidden // heads
        inverse_frequencies, self._rotary_scale = frequencies(config, self._head_size)
        self._inverse_frequencies = inverse_frequencies.to(backend.device)

        self._axes = (
            grid_axes(config, self._head_size) if config.model_type in _GRID_FAMILY else None
        )

        self._embeddings = self._linear(f"{self._prefix}.embed_tokens", embeddings=True)
        self._head = self._linear(head, embeddings=True) if head else self._embeddings
        self._final_norm = self._vector(f"{self._prefix}.norm")
        self._layers = [self._load_layer(index) for index in range(config.num_hidden_layers)]
        # A model with several parts keeps its others under other prefixes.
        own = ("",) if config is whole_config else (f"{self._prefix}.", f"{head}.")
        check_unused((name for name in checkpoint.unread if name.startswith(own)), whole_config)

        def buffer(width: int, rows: int = budget.tokens) -> Tensor:
            return torch.empty(rows, width, dtype=backend.dtype, device=backend.device)

        kv_width = config.num_key_value_heads * self._head_size
        self._qkv_widths = (heads * self._head_size, kv_width, kv_width)
        self._hidden, self._normed = buffer(hidden), buffer(hidden)
        self._cos, self._sin = buffer(self._head_size // 2), buffer(self._head_size // 2)
        self._qkv, self._attended = buffer(sum(self._qkv_widths)), buffer(self._qkv_widths[0])
        self._gate_up = buffer(2 * config.intermediate_size)
        self._logits = buffer(config.vocab_size, budget.logit_rows)
        self._run_head = backend.record(self._describe_head)

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(self._backend.cache_bytes_per_token(layer.attention) for layer in self._layers)

    def allocate_cache(self, blocks: int) -> None:
        self._caches = [self._backend.allocate_cache(x.attention, blocks) for x in self._layers]
        cuts = pairwise([*range(self._deep_layers + 1), len(self._layers)])
        self._stretches = [
            self._backend.record(partial(self._describe_layers, slice(*cut))) for cut in cuts
        ]

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = self._backend.stage(chunks)
        self.run_layers(batch)
        return self.run_head(batch.logit_rows)

    def run_layers(self, batch: Batch) -> None:
        """Up to the last layer's attention. Without images, it never waits for a GPU."""
        chunks, tokens = batch.chunks, len(batch.token_ids)
        self._hidden[:tokens] = self._backend.lookup(self._embeddings, batch.token_ids)
        positions = batch.positions[:, None]
        if self._axes and any(chunk.images for chunk in chunks):
            # As offsets, since only the device knows where a pending chunk lies.
            offsets = np.hstack([grid_offsets(c.images, c.start, c.end) for c in chunks])
            positions = positions + torch.from_numpy(offsets[self._axes].T).to(positions.device)
        angles = positions * self._inverse_frequencies
        torch.mul(angles.cos(), self._rotary_scale, out=self._cos[:tokens])
        torch.mul(angles.sin(), self._rotary_scale, out=self._sin[:tokens])
        images = list(batch.image_features())
        for depth, run in enumerate(self._stretches):
            for image_rows, features in images:
                earlier = self._hidden[image_rows] if depth else 0
                self._hidden[image_rows] = earlier + features[depth].to(self._hidden.dtype)
            run(tokens, batch)

    def run_head(self, logit_rows: Tensor) -> Tensor:
        """The logits of these rows of the last batch, in a buffer that never moves."""
        rows = len(logit_rows)
        self._hidden[:rows] = self._hidden[logit_rows]
        self._attended[:rows] = self._attended[logit_rows]
        self._run_head(rows)
        return self._logits[:rows]

    def _describe_layers(self, stretch: slice, ops: Operations) -> None:
        hidden, normed, epsilon = self._hidden, self._normed, self._config.rms_norm_eps
        q, k, v = self._qkv.split_with_sizes(self._qkv_widths, dim=1)
        for layer, cache in zip(self._layers[stretch], self._caches[stretch], strict=True):
            ops.rms_norm(hidden, layer.attention_norm, epsilon, normed)
            ops.linear(normed, layer.qkv, self._qkv)
            for heads, weight in zip((q, k), layer.head_norms, strict=False):
                ops.rms_norm(heads, weight, epsilon, heads)
            if layer.rotary:
                ops.rotate(self._qkv[:, : -v.shape[1]], self._cos, self._sin)
            ops.attend(q, k, v, cache, self._attended)
            if layer is not self._layers[-1]:
                self._describe_rest(layer, ops)

    def _describe_rest(self, layer: _Layer, ops: Operations) -> None:
        """What follows a layer's attention."""
        hidden, normed = self._hidden, self._normed
        gate, up = self._gate_up.chunk(2, dim=1)
        ops.linear(self._attended, layer.output, hidden, add=True)
        ops.rms_norm(hidden, layer.mlp_norm, self._config.rms_norm_eps, normed)
        ops.linear(normed, layer.gate_up, self._gate_up)
        ops.gated_silu(gate, up, gate)
        ops.linear(gate, layer.down, hidden, add=True)

    def _describe_head(self, ops: Operations) -> None:
        # Nothing reads the last layer's result for the tokens that need no logits.
        self._describe_rest(self._layers[-1], ops)
        ops.rms_norm(self._hidden, self._final_norm, self._config.rms_norm_eps, self._normed)
        ops.linear(self._normed, self._head, self._logits)

    def _load_layer(self, index: int) -> _Layer:
        config, at = self._config, f"{self._prefix}.layers.{index}"
        normed_heads = "qk" if config.model_type.startswith("qwen3") else ""
        return _Layer(
            attention_norm=self._vector(f"{at}.input_layernorm"),
            qkv=self._linear(*(f"{at}.self_attn.{name}_proj" for name in "qkv")),
            head_norms=tuple(self._vector(f"{at}.self_attn.{x}_norm") for x in normed_heads),
            # Despite its name, this list holds 1 for the layers that do use RoPE.
            rotary=config.model_type != "smollm3" or bool(config.no_rope_layers[index]),
            attention=AttentionSpec(
                kv_heads=config.num_key_value_heads,
                key_size=self._head_size,
                value_size=self._head_size,
                scale=self._head_size**-0.5,
                window=_window(config, index),
            ),
            output=self._linear(f"{at}.self_attn.o_proj"),
            mlp_norm=self._vector(f"{at}.post_attention_layernorm"),
            gate_up=self._linear(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"),
            down=self._linear(f"{at}.mlp.down_proj"),
        )

    def _linear(self, *names: str, embeddings: bool = False) -> Weights:
        """Layers that read the same input are fused into one."""
        pack = self._backend.pack_embeddings if embeddings else self._backend.pack
        weight = self._checkpoint.read(*(f"{name}.weight" for name in names))
        if f"{names[0]}.bias" not in self._checkpoint.names:
            return pack(weight)
        return pack(weight, self._checkpoint.read(*(f"{n}.bias" for n in names)))

    def _vector(self, name: str) -> Tensor:
        weight = self._checkpoint.read(f"{name}.weight")
        return weight.to(self._backend.device, self._backend.dtype, copy=True)


def _find_names(
    whole_config: Any, checkpoint: Checkpoint | RandomCheckpoint
) -> tuple[str, str | None]:
    """The prefix of the language model's weights, and the name of its head unless that is tied."""
    config = whole_config.get_text_config()
    if config.model_type not in FAMILY:
        raise Unsuited(f"`{config.model_type}` is not of the Llama family")
    if config.hidden_act not in ("silu", "swish"):
        raise Unsuited(f"its activation is `{config.hidden_act}`")
    if quantization_of(whole_config):
        raise Unsuited("it is quantized")
    if not getattr(config, "is_causal", True):
        raise Unsuited("its attention is not causal")
    embeddings, heads = (
        [n for n in checkpoint.names if n.endswith(end)]
        for end in (".embed_tokens.weight", "lm_head.weight")
    )
    tied = any(getattr(each, "tie_word_embeddings", False) for each in (whole_config, config))
    if len(embeddings) != 1 or not (heads or tied):
        raise Unsuited("its weights are not safetensors under the usual names")
    # Like transformers, believe the weights over a config that calls them tied.
    own_head = heads and not torch.equal(checkpoint.read(heads[0]), checkpoint.read(embeddings[0]))
    return embeddings[0].removesuffix(".embed_tokens.weight"), heads[0].removesuffix(
        ".weight"
    ) if own_head else None


def _window(config: Any, index: int) -> int | None:
    if config.model_type in ("llama", "qwen3_vl_text"):
        return None
    sliding = config.model_type == "mistral" or config.layer_types[index] == "sliding_attention"
    return config.sliding_window if sliding else None
