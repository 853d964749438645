"""What a model's sublayers share: the backend, the weights to load, and the activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from tokenlane.engine.backends.base import Backend, Operations
from tokenlane.engine.backends.operands import Adapters, LayerCache, Weights
from tokenlane.engine.models.description import Decoder, Rope
from tokenlane.engine.weights.adapters import Adapter
from tokenlane.engine.weights.lookup import TensorLookup
from tokenlane.engine.weights.rows import concatenate, kind_of


@dataclass(frozen=True)
class Projection:
    """Linear layers of one input, whose results lie side by side, with their adapters."""

    fused: list[tuple[Weights, slice]]  # each with its columns
    adapted: list[slice]
    adapters: Adapters
    chosen: Tensor

    @property
    def width(self) -> int:
        return int(self.fused[-1][1].stop)

    def __call__(self, ops: Operations, x: Tensor, out: Tensor, *, add: bool = False) -> None:
        if self.width != out.shape[1]:
            raise ValueError(
                f"the weights give {self.width} columns, and the config {out.shape[1]}"
            )
        for weights, columns in self.fused:
            ops.linear(x, weights, out[:, columns] if len(self.fused) > 1 else out, add=add)
        if self.adapted:
            ops.adapt(x, self.adapters, self.chosen, [out[:, each] for each in self.adapted])


class Workspace:
    """Its methods take a layer's index, or None for a name beside the layers."""

    def __init__(
        self,
        decoder: Decoder,
        lookup: TensorLookup,
        prefix: str,
        backend: Backend,
        rows: int,
        adapters: Sequence[Adapter],
    ) -> None:
        self.decoder, self.lookup, self.backend = decoder, lookup, backend
        self._prefix, self._rows, self._adapters = prefix, rows, adapters
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self.hidden = self.buffer("hidden", decoder.hidden_size)
        self.angles: dict[Rope, tuple[Tensor, Tensor]] = {}  # cosines and sines
        self.caches: dict[int, LayerCache] = {}  # by layer
        self.chosen_adapters = torch.full((rows,), -1, device=backend.device)

    def buffer(self, purpose: str, width: int) -> Tensor:
        """[a step's most tokens, width]. All layers use the same one."""
        if (purpose, width) not in self._buffers:
            dtype, device = self.backend.dtype, self.backend.device
            self._buffers[purpose, width] = torch.empty(
                self._rows, width, dtype=dtype, device=device
            )
        return self._buffers[purpose, width]

    def angles_of(self, rope: Rope) -> tuple[Tensor, Tensor]:
        name, width = f"angles {len(self.angles)}", len(rope.inverse_frequencies)
        if rope not in self.angles:
            self.angles[rope] = self.buffer(f"{name} cos", width), self.buffer(f"{name} sin", width)
        return self.angles[rope]

    def layer_inputs(self) -> Tensor:
        """[tokens, layers, width]"""
        assert self.decoder.layer_embeddings
        layers, width = len(self.decoder.layers), self.decoder.layer_embeddings.width
        return self.buffer("layer inputs", layers * width).view(-1, layers, width)

    def module(self, layer: int | None) -> str:
        return self._prefix if layer is None else f"{self._prefix}.layers.{layer}"

    def vector(self, layer: int | None, name: str) -> Tensor:
        return self.on_device(self.lookup.vector(self.module(layer), name))

    def on_device(self, stored: Tensor) -> Tensor:
        """A copy in fp32."""
        return stored.to(self.backend.device, torch.float32, copy=True).contiguous()

    def norm(self, layer: int | None, name: str) -> Tensor:
        weight, offset = self.vector(layer, name), self.decoder.norm_offset
        return weight + offset if offset else weight.to(self.backend.dtype)

    def normalize(self, ops: Operations, x: Tensor, weight: Tensor, out: Tensor) -> None:
        ops.rms_norm(x, weight, self.decoder.norm_epsilon, out)

    def experts(self, layer: int, name: str, count: int) -> Weights:
        return self.backend.pack_experts(
            *self.lookup.linear(self.module(layer), name, count), count
        )

    def projection(self, layer: int | None, *names: str, exact: bool = False) -> Projection:
        """Neighbours of one format are fused."""
        module, pack = self.module(layer), self.backend.pack_exact if exact else self.backend.pack
        linears = [self.lookup.linear(module, name) for name in names]
        fused, end = [], 0
        for _, run in groupby(linears, lambda linear: (kind_of(linear[0]), linear[1] is None)):
            weights, biases = zip(*run, strict=True)
            weight, bias = concatenate(weights), None if biases[0] is None else torch.cat(biases)
            fused.append((pack(weight, bias), slice(end, end := end + weight.shape[0])))
        adapted, adapters, end = [], [], 0
        for name, (weight, _) in zip(names, linears, strict=True):
            columns = slice(end, end := end + weight.shape[0])
            found = [x.take(self.lookup.places(module, name), weight.shape) for x in self._adapters]
            if any(found):
                adapted.append(columns)
                adapters.append(found)
        return Projection(
            fused, adapted, self.backend.pack_adapters(adapters), self.chosen_adapters
        )
