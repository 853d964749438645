"""The backend in plain torch: the reference for our kernels, and what runs without them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenlane.engine.backends.base import Operations, Program
from tokenlane.engine.backends.eager import Eager, rows_of
from tokenlane.engine.backends.operands import Adapters, AttentionSpec, LayerCache, LowRank, Weights
from tokenlane.engine.backends.scaling import quantize_in_rows, read_in_rows
from tokenlane.engine.scheduling.batch import Batch, Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
from tokenlane.engine.weights.quantized import Matrix, Quantization, QuantizedMatrix


class TorchBackend:
    """Works on any device and in any dtype. It describes the model anew for each step."""

    name = "torch"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None
    ) -> None:
        self.device, self.dtype, self.quantization = device, dtype, quantization

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        if self.quantization and isinstance(weight, Tensor):
            codes, scaling = quantize_in_rows(weight.to(self.device), self.quantization)
            return Weights(codes, self._bias(bias), scaling)
        return self.pack_exact(weight, bias)

    def pack_embeddings(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        return self.pack_exact(weight, bias)

    def pack_exact(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        if isinstance(weight, QuantizedMatrix):
            codes, scaling = read_in_rows(weight, self.device)
            order = None if weight.order is None else weight.order.to(self.device)
            return Weights(codes, self._bias(bias), scaling, order)
        # The CPU computes in fp32, but keeps 16-bit weights as they are to spare memory.
        stored = weight.dtype if self.device.type == "cpu" else self.dtype
        return Weights(weight.to(self.device, stored, copy=True), self._bias(bias))

    def pack_experts(self, weight: Matrix, bias: Tensor | None, count: int) -> Weights:
        """Its codes are [experts, outputs, ...]. Its scales and bias stay one run of rows."""
        packed = self.pack(weight, bias)
        return replace(packed, data=packed.data.contiguous().unflatten(0, (count, -1)))

    def pack_adapters(self, adapters: Adapters) -> Adapters:
        return [
            [x and LowRank(*(matrix.to(self.device, self.dtype) for matrix in x)) for x in each]
            for each in adapters
        ]

    def _bias(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.to(self.device, self.dtype, copy=True)

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        return rows_of(weights, ids)

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * (spec.key_size + spec.value_size) * self.dtype.itemsize

    def allocate_cache(self, spec: AttentionSpec, blocks: int) -> LayerCache:
        keys, values = (
            torch.empty(
                (blocks, BLOCK_TOKENS, spec.kv_heads, size), dtype=self.dtype, device=self.device
            )
            for size in (spec.key_size, spec.value_size)
        )
        return LayerCache(spec, keys, values)

    def state_shape(self, heads: int, value_size: int, key_size: int) -> tuple[int, ...]:
        return heads, value_size, key_size

    def allocate_states(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(slots, *shape, dtype=torch.float32, device=self.device)

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        return PackedBatch.pack(chunks, self.device)

    def record(self, describe: Callable[[Operations], None]) -> Program:
        def run(rows: int, batch: Batch | None = None) -> None:
            describe(Eager(rows, batch))

        return run
