"""The operations on our C kernels. A program is recorded once and then runs in a single call."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenlane.engine.backends.base import AttentionSpec, LayerCache, Operations, Program, Weights
from tokenlane.engine.backends.cpu.arena import Arena
from tokenlane.engine.backends.cpu.bf12 import pack_bf12
from tokenlane.engine.backends.cpu.kernels import binding
from tokenlane.engine.backends.cpu.kernels.binding import DEPTH_UNIT, PANEL
from tokenlane.engine.backends.cpu.packing import Panels, fits, pack_plain, pack_quantized, padded
from tokenlane.engine.scheduling.batch import Batch, Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
from tokenlane.engine.weights.quantized import Matrix, Quantization, QuantizedMatrix, quantize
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

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        return PackedBatch.pack(chunks, self.device)

    def record(self, describe: Callable[[Operations], None]) -> Program:
        recorder = _Recorder(narrow=self._narrow)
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
            layout = binding.Batch(rows)
            if batch is not None:
                assert isinstance(batch, PackedBatch)
                indexes = (
                    batch.starts,
                    batch.positions,
                    batch.reaches,
                    batch.slots,
                    batch.block_tables,
                )
                pointers = (index.data_ptr() for index in indexes)
                width = batch.block_tables.shape[1]
                layout = binding.Batch(rows, len(batch.chunks), *pointers, width)
            if rows:
                threads = torch.get_num_threads()
                self.library.tokenlane_run(operations, len(operations), layout, threads)

        return run


def _with_bias(panels: Panels, bias: Tensor | None) -> Panels:
    return panels if bias is None else replace(panels, bias=bias.to(torch.float32, copy=True))


class _Recorder:
    """Writes each operation as its C struct, and keeps alive the tensors that it points to."""

    def __init__(self, *, narrow: bool) -> None:
        self._narrow, self._scratch = narrow, torch.empty(0)
        self.calls: list[ctypes.Structure] = []
        self.capacity = 1 << 62
        self._tensors: list[Tensor] = []

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None:
        assert isinstance(weights, Panels)
        if weights.shape != (out.shape[1], x.shape[1]):
            raise ValueError(f"the weights do not map {x.shape[1]} columns to {out.shape[1]}")
        if (floats := len(x) * padded(x.shape[1], DEPTH_UNIT)) > len(self._scratch):
            self._scratch = torch.empty(floats)
        panels, *others = map(
            self._pointer, (weights.data, weights.bias, weights.order, self._scratch)
        )
        self._pointer(weights.exceptions)
        layout = ctypes.pointer(weights.layout)
        self.calls.append(
            binding.Linear(*self._matrices(x, out), panels, layout, *others, self._narrow, add)
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        if x.shape[1] % len(weight):
            raise ValueError(f"a norm of {len(weight)} does not divide {x.shape[1]} columns")
        matrices = self._matrices(x, out)
        self.calls.append(binding.RmsNorm(*matrices, self._pointer(weight), len(weight), epsilon))

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.calls.append(binding.Rotary(*self._matrices(heads, cos, sin)))

    def gated_silu(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        self.calls.append(binding.GatedSilu(*self._matrices(gate, up, out)))

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        self.calls.append(binding.Add(*self._matrices(x, out), scale))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, out: Tensor) -> None:
        spec = cache.spec
        pointers = map(self._pointer, (cache.keys, cache.values, spec.sinks))
        settings = (spec.kv_heads, spec.window or 0, spec.scale, spec.soft_cap or 0)
        self.calls.append(binding.Attention(*self._matrices(q, k, v, out), *pointers, *settings))

    def _pointer(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def _matrices(self, *tensors: Tensor) -> list[binding.Matrix]:
        for tensor in tensors:
            if tensor.dtype != torch.float32 or (tensor.stride(1) != 1 and tensor.shape[1] > 1):
                raise ValueError("the kernels need fp32 rows with no gaps")
            self.capacity = min(self.capacity, len(tensor))
        return [binding.Matrix(self._pointer(t), t.shape[1], t.stride(0)) for t in tensors]
