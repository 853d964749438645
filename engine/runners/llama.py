"""The fast path: the Llama family, written in the backends' operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.backends.base import AttentionSpec, Backend, Operations, Weights
from tokenlane.engine.batch import Batch, Chunk
from tokenlane.engine.checkpoint import Checkpoint
from tokenlane.engine.runners.base import Runner, Unsuited
from tokenlane.engine.runners.rope import frequencies
from tokenlane.engine.scheduler import Budget

FAMILY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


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
        self, config: Any, checkpoint: Checkpoint, backend: Backend, budget: Budget
    ) -> None:
        _check_suited(config, checkpoint)
        self._config, self._checkpoint, self._backend = config, checkpoint, backend
        heads, hidden = config.num_attention_heads, config.hidden_size
        self._head_size = getattr(config, "head_dim", None) or hidden // heads
        inverse_frequencies, self._rotary_scale = frequencies(config, self._head_size)
        self._inverse_frequencies = inverse_frequencies.to(backend.device)

        self._embeddings = self._linear("model.embed_tokens")
        self._head = self._linear("lm_head") if _has_own_head(checkpoint) else self._embeddings
        self._final_norm = self._vector("model.norm")
        self._layers = [self._load_layer(index) for index in range(config.num_hidden_layers)]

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
        self._run_layers = self._backend.record(self._describe_layers)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = Batch.pack(chunks, self._backend.device)
        tokens, rows = len(batch.token_ids), len(batch.logit_rows)
        self._hidden[:tokens] = self._backend.lookup(self._embeddings, batch.token_ids)
        angles = batch.positions[:, None] * self._inverse_frequencies
        self._cos[:tokens] = angles.cos() * self._rotary_scale
        self._sin[:tokens] = angles.sin() * self._rotary_scale
        self._run_layers(tokens, batch)
        if rows < tokens:
            self._hidden[:rows] = self._hidden[batch.logit_rows]
        self._run_head(rows)
        return self._logits[:rows].float()

    def _describe_layers(self, ops: Operations) -> None:
        hidden, normed, epsilon = self._hidden, self._normed, self._config.rms_norm_eps
        q, k, v = self._qkv.split_with_sizes(self._qkv_widths, dim=1)
        gate, up = self._gate_up.chunk(2, dim=1)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            ops.rms_norm(hidden, layer.attention_norm, epsilon, normed)
            ops.linear(normed, layer.qkv, self._qkv)
            for heads, weight in zip((q, k), layer.head_norms, strict=False):
                ops.rms_norm(heads, weight, epsilon, heads)
            if layer.rotary:
                ops.rotate(self._qkv[:, : -v.shape[1]], self._cos, self._sin)
            ops.attend(q, k, v, cache, self._attended)
            ops.linear(self._attended, layer.output, hidden, add=True)
            ops.rms_norm(hidden, layer.mlp_norm, epsilon, normed)
            ops.linear(normed, layer.gate_up, self._gate_up)
            ops.gated_silu(gate, up, gate)
            ops.linear(gate, layer.down, hidden, add=True)

    def _describe_head(self, ops: Operations) -> None:
        ops.rms_norm(self._hidden, self._final_norm, self._config.rms_norm_eps, self._normed)
        ops.linear(self._normed, self._head, self._logits)

    def _load_layer(self, index: int) -> _Layer:
        config, at = self._config, f"model.layers.{index}"
        normed_heads = "qk" if config.model_type == "qwen3" else ""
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

    def _linear(self, *names: str) -> Weights:
        """Layers that read the same input are fused into one."""
        weight = self._checkpoint.read(*(f"{name}.weight" for name in names))
        if f"{names[0]}.bias" not in self._checkpoint.names:
            return self._backend.pack(weight)
        return self._backend.pack(weight, self._checkpoint.read(*(f"{n}.bias" for n in names)))

    def _vector(self, name: str) -> Tensor:
        weight = self._checkpoint.read(f"{name}.weight")
        return weight.to(self._backend.device, self._backend.dtype, copy=True)


def _check_suited(config: Any, checkpoint: Checkpoint) -> None:
    if config.model_type not in FAMILY:
        raise Unsuited(f"`{config.model_type}` is not of the Llama family")
    if config.hidden_act not in ("silu", "swish"):
        raise Unsuited(f"its activation is `{config.hidden_act}`")
    if getattr(config, "quantization_config", None):
        raise Unsuited("it is quantized")
    if not getattr(config, "is_causal", True):
        raise Unsuited("its attention is not causal")
    if "model.embed_tokens.weight" not in checkpoint.names or not (
        config.tie_word_embeddings or "lm_head.weight" in checkpoint.names
    ):
        raise Unsuited("its weights are not safetensors under the usual names")


def _has_own_head(checkpoint: Checkpoint) -> bool:
    """Like transformers, believe the weights over a config that calls them tied."""
    return "lm_head.weight" in checkpoint.names and not torch.equal(
        checkpoint.read("lm_head.weight"), checkpoint.read("model.embed_tokens.weight")
    )


def _window(config: Any, index: int) -> int | None:
    if config.model_type == "llama":
        return None
    sliding = config.model_type == "mistral" or config.layer_types[index] == "sliding_attention"
    return config.sliding_window if sliding else None
