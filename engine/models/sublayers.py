"""The halves of a decoder's layers: each loads its weights, and writes itself in operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.backends.base import AttentionSpec, Backend, Operations, Weights
from tokenlane.engine.models.cache_spec import FixedState, KeysAndValues
from tokenlane.engine.models.description import Attention, Decoder, DenseFeedForward, Sublayer
from tokenlane.engine.weights.quantized import concatenate, kind_of
from tokenlane.engine.weights.source import WeightSource


class Workspace:
    """What a model's sublayers share: the backend, the weights to load, and the activations."""

    def __init__(self, decoder: Decoder, source: WeightSource, backend: Backend, rows: int) -> None:
        self.decoder, self.backend, self._source, self._rows = decoder, backend, source, rows
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self.hidden, self.normed = (self.buffer(x, decoder.hidden_size) for x in ("x", "normed"))
        angles = len(decoder.rope.inverse_frequencies)
        self.cos, self.sin = self.buffer("cos", angles), self.buffer("sin", angles)

    def buffer(self, purpose: str, width: int) -> Tensor:
        """[a step's most tokens, width]. All layers use the same one."""
        if (purpose, width) not in self._buffers:
            dtype, device = self.backend.dtype, self.backend.device
            self._buffers[purpose, width] = torch.empty(
                self._rows, width, dtype=dtype, device=device
            )
        return self._buffers[purpose, width]

    def vector(self, name: str) -> Tensor:
        weight = self._source.read(f"{name}.weight")
        return weight.to(self.backend.device, self.backend.dtype, copy=True)

    def linear(self, name: str, *, embeddings: bool = False) -> Weights:
        pack = self.backend.pack_embeddings if embeddings else self.backend.pack
        return pack(self._source.read_matrix(f"{name}.weight"), self._bias(name))

    def linears(self, names: Sequence[str], out: Tensor) -> list[tuple[Weights, Tensor]]:
        """Of one input, each with its columns of `out`. Neighbours of one format are fused."""
        layers = [(self._source.read_matrix(f"{x}.weight"), self._bias(x)) for x in names]
        fused = []
        for _, run in groupby(layers, lambda layer: (kind_of(layer[0]), layer[1] is None)):
            weights, biases = zip(*run, strict=True)
            weight, bias = concatenate(weights), None if biases[0] is None else torch.cat(biases)
            fused.append((self.backend.pack(weight, bias), weight.shape[0]))
        packed, widths = zip(*fused, strict=True)
        return list(zip(packed, out.split_with_sizes(widths, dim=1), strict=True))

    def _bias(self, name: str) -> Tensor | None:
        return self._source.read(f"{name}.bias") if f"{name}.bias" in self._source.names else None


class LoadedSublayer(ABC):
    """It has two parts. Between them, the last layer drops the rows that need no logits."""

    result: Tensor  # what `begin` leaves for `end`
    cache_use: KeysAndValues | FixedState | None = None

    def __init__(self, sublayer: Sublayer, layer: str, space: Workspace, projected: Tensor) -> None:
        self._space = space
        self._norm_before, self._norm_after = (
            space.vector(f"{layer}.{name}") if name else None
            for name in (sublayer.norm_before, sublayer.norm_after)
        )
        self._inputs = space.linears([f"{layer}.{name}" for name in sublayer.inputs], projected)
        self._output = space.linear(f"{layer}.{sublayer.output}")

    def allocate_cache(self, blocks: int) -> None:  # noqa: B027 (a feed-forward keeps nothing)
        """Before its operations are recorded."""

    def begin(self, ops: Operations) -> None:
        x = self._space.hidden
        if self._norm_before is not None:
            self._norm(ops, x, self._norm_before, self._space.normed)
            x = self._space.normed
        for weights, columns in self._inputs:
            ops.linear(x, weights, columns)
        self._compute(ops)

    def end(self, ops: Operations) -> None:
        space, scale = self._space, self._space.decoder.residual_scale
        if self._norm_after is None and scale == 1:
            ops.linear(self.result, self._output, space.hidden, add=True)
            return
        ops.linear(self.result, self._output, space.normed)
        if self._norm_after is not None:
            self._norm(ops, space.normed, self._norm_after, space.normed)
        ops.add(space.normed, scale, space.hidden)

    @abstractmethod
    def _compute(self, ops: Operations) -> None:
        """From the projected inputs to `result`."""

    def _norm(self, ops: Operations, x: Tensor, weight: Tensor, out: Tensor) -> None:
        ops.rms_norm(x, weight, self._space.decoder.norm_epsilon, out)


class LoadedAttention(LoadedSublayer):
    """Attention over keys and values in the scheduler's blocks."""

    def __init__(self, sublayer: Attention, layer: str, space: Workspace) -> None:
        size = sublayer.head_size
        widths = [heads * size for heads in (sublayer.heads, sublayer.kv_heads, sublayer.kv_heads)]
        projected = space.buffer("qkv", sum(widths))
        super().__init__(sublayer, layer, space, projected)
        self._qkv = projected.split_with_sizes(widths, dim=1)
        self._rotated = projected[:, : -widths[2]] if sublayer.rotary else None
        self._qk_norms = [space.vector(f"{layer}.{name}") for name in sublayer.qk_norms or ()]
        self._spec = AttentionSpec(
            kv_heads=sublayer.kv_heads,
            key_size=size,
            value_size=size,
            scale=sublayer.scale,
            window=sublayer.window,
        )
        self.result = space.buffer("attended", widths[0])
        self.cache_use = KeysAndValues(
            space.backend.cache_bytes_per_token(self._spec), sublayer.window
        )

    def allocate_cache(self, blocks: int) -> None:
        self._cache = self._space.backend.allocate_cache(self._spec, blocks)

    def _compute(self, ops: Operations) -> None:
        q, k, v = self._qkv
        for heads, weight in zip((q, k), self._qk_norms, strict=False):
            self._norm(ops, heads, weight, heads)
        if self._rotated is not None:
            ops.rotate(self._rotated, self._space.cos, self._space.sin)
        ops.attend(q, k, v, self._cache, self.result)


class LoadedFeedForward(LoadedSublayer):
    """One SwiGLU for every token."""

    def __init__(self, sublayer: DenseFeedForward, layer: str, space: Workspace) -> None:
        projected = space.buffer("gate_up", 2 * sublayer.width)
        super().__init__(sublayer, layer, space, projected)
        self.result, self._up = projected.chunk(2, dim=1)

    def _compute(self, ops: Operations) -> None:
        ops.gated_silu(self.result, self._up, self.result)


_LOADERS: dict[type[Sublayer], Callable[[Any, str, Workspace], LoadedSublayer]] = {
    Attention: LoadedAttention,
    DenseFeedForward: LoadedFeedForward,
}


def load_sublayer(sublayer: Sublayer, layer: str, space: Workspace) -> LoadedSublayer:
    """`layer` is the name of its layer."""
    return _LOADERS[type(sublayer)](sublayer, layer, space)
