"""The operations in plain torch: the reference for our kernels, and what runs without them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.backends.base import AttentionSpec, LayerCache, Operations, Program, Weights
from tokenlane.engine.backends.scaling import dequantize, quantize_in_rows, read_in_rows
from tokenlane.engine.scheduling.batch import Batch, Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
from tokenlane.engine.weights.quantized import Matrix, Quantization, QuantizedMatrix

# Bounds the memory that attention scores and widened weights take.
_SCRATCH_ELEMENTS = 1 << 22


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
        return self.pack_embeddings(weight, bias)

    def pack_embeddings(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        if isinstance(weight, QuantizedMatrix):
            codes, scaling = read_in_rows(weight, self.device)
            order = None if weight.order is None else weight.order.to(self.device)
            return Weights(codes, self._bias(bias), scaling, order)
        # The CPU computes in fp32, but keeps 16-bit weights as they are to spare memory.
        stored = weight.dtype if self.device.type == "cpu" else self.dtype
        return Weights(weight.to(self.device, stored, copy=True), self._bias(bias))

    def _bias(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.to(self.device, self.dtype, copy=True)

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        return _rows_of(weights, ids)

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

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        return PackedBatch.pack(chunks, self.device)

    def record(self, describe: Callable[[Operations], None]) -> Program:
        def run(rows: int, batch: Batch | None = None) -> None:
            describe(_Eager(rows, batch))

        return run


class _Eager:
    """Does each operation at once."""

    def __init__(self, rows: int, batch: Batch | None) -> None:
        self._rows = rows
        self._batch = batch

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None:
        x, out = x[: self._rows], out[: self._rows]
        if weights.order is not None:
            x = x[:, weights.order]
        outputs, ready = len(weights.data), weights.data.dtype == x.dtype
        stride = outputs if ready else max(_SCRATCH_ELEMENTS // x.shape[1], 1)
        for start in range(0, outputs, stride):
            part = slice(start, start + stride)
            bias = None if weights.bias is None else weights.bias[part]
            product = functional.linear(x, _rows_of(weights, part).to(x.dtype), bias)
            if add:
                out[:, part] += product
            else:
                out[:, part] = product

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        runs = x[: self._rows].unflatten(1, (-1, len(weight))).float()
        normed = functional.rms_norm(runs, (len(weight),), eps=epsilon).to(x.dtype)
        out[: self._rows] = (normed * weight).flatten(1)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        halves = heads[: self._rows].unflatten(1, (-1, 2, cos.shape[1]))
        x, y = halves.unbind(2)
        cos, sin = cos[: self._rows, None], sin[: self._rows, None]
        halves.copy_(torch.stack((x * cos - y * sin, y * cos + x * sin), dim=2))

    def gated_silu(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        out[: self._rows] = functional.silu(gate[: self._rows]) * up[: self._rows]

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        out[: self._rows].add_(x[: self._rows], alpha=scale)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, out: Tensor) -> None:
        batch, spec = self._batch, cache.spec
        assert isinstance(batch, PackedBatch)
        for stored, new in ((cache.keys, k), (cache.values, v)):
            stored.flatten(0, 1).flatten(1)[batch.slots] = new[: self._rows]
        queries = q[: self._rows].unflatten(1, (spec.kv_heads, -1, spec.key_size))
        heads, row = q.shape[1] // spec.key_size, 0
        for chunk, table in zip(batch.chunks, batch.block_tables, strict=True):
            for start, end in _pieces(chunk, heads):
                rows = slice(row, row := row + end - start)
                span = (start, chunk.end if chunk.images else end)
                out[rows] = _attend(
                    queries[rows], batch.reaches[rows], cache, table, *span
                ).flatten(1)


def _rows_of(weights: Weights, rows: slice | Tensor) -> Tensor:
    stored, scaling = weights.data[rows], weights.scaling
    return dequantize(stored, scaling.of_rows(rows)) if scaling else stored


def _pieces(chunk: Chunk, heads: int) -> list[tuple[int, int]]:
    stride = max(4 * _SCRATCH_ELEMENTS // (heads * chunk.end), 1)
    return [(at, min(at + stride, chunk.end)) for at in range(chunk.start, chunk.end, stride)]


def _attend(
    queries: Tensor, reaches: Tensor, cache: LayerCache, table: Tensor, start: int, end: int
) -> Tensor:
    """queries: [tokens, kv heads, group, key size], from `start` on. None sees as far as `end`."""
    spec = cache.spec
    first_block = max(start + 1 - spec.window, 0) // BLOCK_TOKENS if spec.window else 0
    first = first_block * BLOCK_TOKENS
    blocks = table[first_block : (end - 1) // BLOCK_TOKENS + 1]
    keys = cache.keys[blocks].flatten(0, 1)[: end - first]
    values = cache.values[blocks].flatten(0, 1)[: end - first]

    scores = torch.einsum("qhgd,khd->hgqk", queries.float() * spec.scale, keys.float())
    if spec.soft_cap:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    positions = torch.arange(first, end, device=queries.device)
    distance = positions[start - first :][: len(queries), None] - positions
    scores.masked_fill_(
        (positions > reaches[:, None]) | (distance >= (spec.window or end)), -torch.inf
    )
    if spec.sinks is not None:
        sinks = spec.sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat((scores, sinks), dim=-1)
    weights = scores.softmax(-1)[..., : end - first].to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values)
