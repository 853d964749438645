"""The backend on our C kernels. A program is recorded once and then runs in a single call."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from tokenlane.engine.backends.base import Operations, Program
from tokenlane.engine.backends.cpu.arena import Arena
from tokenlane.engine.backends.cpu.bf12 import pack_bf12
from tokenlane.engine.backends.cpu.kernels import binding
from tokenlane.engine.backends.cpu.kernels.binding import PANEL
from tokenlane.engine.backends.cpu.packing import (
    Panels,
    fits,
    pack_low_rank,
    pack_plain,
    pack_quantized,
    padded,
)
from tokenlane.engine.backends.cpu.recorder import Recorder
from tokenlane.engine.backends.operands import Adapters, AttentionSpec, LayerCache, Weights
from tokenlane.engine.scheduling.batch import Batch, Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
from tokenlane.engine.weights.quantized import Matrix, Quantization, QuantizedMatrix, quantize
from tokenlane.engine.weights.rows import take_rows
from tokenlane.pipeline.errors import ConfigError

_ROUNDED_GROUP = 32


class NativeBackend:
    """Keeps activations in fp32 and the cache in fp16. Raises `Unavailable` without its kernels."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self,
        build: str | None = None,
        quantization: Quantization | None = None,
        *,
        narrow: bool = True,
    ) -> None:
        """`narrow`: quantized weights may meet int8 inputs, and bf16 weights bf16 ones."""
        build = build or next(binding.usable_builds())
        self.library, self.name = binding.load_library(build), f"native {binding.BUILDS[build]}"
        self._quantization, self._narrow = quantization, narrow
        self._compresses = narrow and build.endswith("bf16")
        self._arena = Arena()

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        return _with_bias(self._pack(weight, self._quantization), bias)

    def pack_embeddings(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        return _with_bias(self._pack(weight, self._quantization and "int8"), bias)

    def pack_exact(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        return _with_bias(self._pack(weight, None), bias)

    def pack_experts(self, weight: Matrix, bias: Tensor | None, count: int) -> Weights:
        if (outputs := weight.shape[0] // count) % PANEL:  # Each must begin a panel.
            own = torch.arange(padded(outputs, PANEL)).clamp(max=outputs - 1)
            rows = (torch.arange(count)[:, None] * outputs + own).flatten()
            weight, bias = take_rows(weight, rows), None if bias is None else bias[rows]
        return self.pack(weight, bias)

    def pack_adapters(self, adapters: Adapters) -> Adapters:
        """They are mostly stored in fp32, which would take as long to read as the base."""
        dtype = torch.float16 if self._narrow else torch.float32
        return [[x and pack_low_rank(x, dtype, self._arena) for x in each] for each in adapters]

    def _pack(self, weight: Matrix, kind: Quantization | None) -> Panels:
        """Only a `kind` changes any value."""
        if isinstance(weight, QuantizedMatrix):
            return pack_quantized(weight, self._arena)
        if kind:
            rounded = QuantizedMatrix(
                (len(weight), weight.shape[1]),
                lambda rows: quantize(weight[rows], kind, _ROUNDED_GROUP),
            )
            return pack_quantized(rounded, self._arena)
        dtype = weight.dtype if weight.itemsize == 2 else torch.float32
        # Most fp16 files were converted from bf16, and go back with no loss.
        if dtype == torch.float16 and fits(weight, torch.bfloat16):
            dtype = torch.bfloat16
        smaller = self._compresses and dtype == torch.bfloat16 and pack_bf12(weight, self._arena)
        return smaller or pack_plain(weight, dtype, self._arena)

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        assert isinstance(weights, Panels)
        wanted, (outputs, inputs) = ids.tolist(), weights.shape
        if not 0 <= min(wanted) <= max(wanted) < outputs:
            raise IndexError("a token id is outside the embeddings")
        rows = torch.empty(len(wanted), inputs)
        self.library.tokenlane_lookup(
            weights.data.data_ptr(),
            weights.layout,
            (ctypes.c_int64 * len(wanted))(*wanted),
            len(wanted),
            binding.Matrix(rows.data_ptr(), inputs, inputs),
        )
        return rows

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * (spec.key_size + padded(spec.value_size, PANEL)) * 2

    def allocate_cache(self, spec: AttentionSpec, blocks: int) -> LayerCache:
        if max(spec.key_size, spec.value_size) > binding.MAX_HEAD_SIZE:
            raise ConfigError(
                f"the native kernels take attention heads of up to {binding.MAX_HEAD_SIZE}; "
                "set `kernels: torch` for this model"
            )
        keys = (blocks, spec.kv_heads, spec.key_size, BLOCK_TOKENS)
        values = (
            blocks,
            spec.kv_heads,
            padded(spec.value_size, PANEL) // PANEL,
            BLOCK_TOKENS,
            PANEL,
        )
        return LayerCache(spec, *(self._arena.zeros(s, torch.float16) for s in (keys, values)))

    def state_shape(self, heads: int, value_size: int, key_size: int) -> tuple[int, ...]:
        return heads, padded(value_size, PANEL) // PANEL, key_size, PANEL

    def allocate_states(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        return self._arena.zeros((slots, *shape), torch.float32)

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        return PackedBatch.pack(chunks, self.device)

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """What is recorded meanwhile keeps its inputs in fp32."""
        narrow, self._narrow = self._narrow, False
        try:
            yield
        finally:
            self._narrow = narrow

    def record(self, describe: Callable[[Operations], None]) -> Program:
        recorder = Recorder(narrow=self._narrow)
        describe(recorder)
        operations = (binding.Operation * len(recorder.calls))(
            *(
                binding.Operation(binding.KINDS.index(type(c)), ctypes.addressof(c))
                for c in recorder.calls
            )
        )

        def run(rows: int, batch: Batch | None = None) -> None:
            # Besides guarding memory, this keeps the recorder and its tensors alive.
            if rows > recorder.capacity:
                raise ValueError(f"{rows} rows do not fit buffers of {recorder.capacity}")
            layout = binding.Batch(rows) if batch is None else _layout_of(rows, batch)
            if rows:
                threads = torch.get_num_threads()
                self.library.tokenlane_run(operations, len(operations), layout, threads)

        return run


def _layout_of(rows: int, batch: Batch) -> binding.Batch:
    assert isinstance(batch, PackedBatch)
    indexes = (batch.starts, batch.states, batch.positions, batch.reaches)
    pagings = ((x.slots.data_ptr(), x.tables.data_ptr()) for x in (batch.whole, batch.windowed))
    pointers, width = (index.data_ptr() for index in indexes), batch.whole.tables.shape[1]
    return binding.Batch(rows, len(batch.chunks), *pointers, *pagings, width)


def _with_bias(panels: Panels, bias: Tensor | None) -> Panels:
    return panels if bias is None else replace(panels, bias=bias.to(torch.float32, copy=True))
