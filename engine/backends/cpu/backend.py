"""The operations on our C kernels. A program is recorded once and then runs in a single call."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.backends.base import AttentionSpec, LayerCache, Operations, Program, Weights
from tokenlane.engine.backends.cpu.arena import Arena
from tokenlane.engine.backends.cpu.kernels import binding
from tokenlane.engine.backends.cpu.kernels.binding import GROUP, PANEL
from tokenlane.engine.scheduling.batch import Batch, Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
from tokenlane.pipeline.errors import ConfigError

_FORMATS = (torch.bfloat16, torch.float16, torch.float32, torch.int8)  # in the order of `Format`
_PACKED_AT_ONCE = 1 << 20  # weights, which bounds the memory that loading takes
_SCALE_ROWS = 2  # of a group of int8, that its fp16 scales fill


class NativeBackend:
    """Computes in fp32 over an fp16 cache. Raises `Unavailable` if the kernels are not built."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, *, int8: bool = False, portable: bool = False) -> None:
        self.library, kind = binding.load_library(portable=portable)
        self.name = f"native {kind}"
        self._int8 = int8
        self._arena = Arena()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Weights:
        """Into panels, [outputs / PANEL, inputs, PANEL]. Only int8 changes any value."""
        outputs, inputs = weight.shape
        dtype = weight.dtype if weight.dtype in _FORMATS[:3] else torch.float32
        dtype = torch.int8 if self._int8 else dtype
        shape = (_whole_panels(outputs) // PANEL, _depth(inputs, dtype), PANEL)
        panels, count = self._arena.zeros(shape, dtype), max(_PACKED_AT_ONCE // PANEL // inputs, 1)
        for rows, target in zip(weight.split(count * PANEL), panels.split(count), strict=True):
            if len(rows) % PANEL:
                rows = functional.pad(rows, (0, 0, 0, -len(rows) % PANEL))
            columns = rows.reshape(-1, PANEL, inputs).transpose(1, 2)
            if dtype == torch.int8:
                target.copy_(_quantize(columns))
            elif dtype == torch.bfloat16:  # see `widen` in simd.h
                target[..., 0::2], target[..., 1::2] = columns.chunk(2, dim=2)
            else:
                target.copy_(columns)
        if bias is not None:
            bias = functional.pad(bias.float(), (0, -outputs % PANEL))
        return Weights(panels, bias, inputs)

    pack_embeddings = pack

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        wanted = ids.tolist()
        if not 0 <= min(wanted) <= max(wanted) < len(weights.data) * PANEL:
            raise IndexError("a token id is outside the embeddings")
        rows = torch.empty(len(wanted), weights.inputs)
        matrix = binding.Matrix(rows.data_ptr(), weights.inputs, weights.inputs)
        weight_format = _FORMATS.index(weights.data.dtype)
        linear = binding.Linear(matrix, matrix, weights.data.data_ptr(), None, weight_format)
        self.library.tokenlane_lookup(linear, (ctypes.c_int64 * len(wanted))(*wanted), len(wanted))
        return rows

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * (spec.key_size + _whole_panels(spec.value_size)) * 2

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
            _whole_panels(spec.value_size) // PANEL,
            BLOCK_TOKENS,
            PANEL,
        )
        return LayerCache(spec, *(self._arena.zeros(s, torch.float16) for s in (keys, values)))

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        return PackedBatch.pack(chunks, self.device)

    def record(self, describe: Callable[[Operations], None]) -> Program:
        recorder = _Recorder()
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


class _Recorder:
    """Writes each operation as its C struct, and keeps alive the tensors that it points to."""

    def __init__(self) -> None:
        self.calls: list[ctypes.Structure] = []
        self.capacity = 1 << 62
        self._tensors: list[Tensor] = []

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None:
        if (len(weights.data) * PANEL, weights.inputs) != (_whole_panels(out.shape[1]), x.shape[1]):
            raise ValueError(f"the weights do not map {x.shape[1]} columns to {out.shape[1]}")
        pointers = map(self._pointer, (weights.data, weights.bias))
        weight_format = _FORMATS.index(weights.data.dtype)
        self.calls.append(binding.Linear(*self._matrices(x, out), *pointers, weight_format, add))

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


def _quantize(columns: Tensor) -> Tensor:
    """[panels, inputs, PANEL] to groups of bytes, each led by its columns' fp16 scales."""
    padded = functional.pad(columns.float(), (0, 0, 0, -columns.shape[1] % GROUP))
    groups = padded.unflatten(1, (-1, GROUP)).contiguous()
    scales = (groups.abs().amax(2, keepdim=True) / 127).half().clamp_(min=2**-24)
    values = groups.div_(scales).round_().clamp_(-127, 127).to(torch.int8)
    header = scales.view(torch.int8).view(*scales.shape[:2], _SCALE_ROWS, PANEL)
    return torch.cat((header, values), dim=2).flatten(1, 2)


def _depth(inputs: int, dtype: torch.dtype) -> int:
    return -(-inputs // GROUP) * (_SCALE_ROWS + GROUP) if dtype == torch.int8 else inputs


def _whole_panels(columns: int) -> int:
    return columns + -columns % PANEL
