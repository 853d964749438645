"""The operations on our C kernels. A program is recorded once and then runs in a single call."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.backends.arena import Arena
from tokenlane.engine.backends.base import AttentionSpec, LayerCache, Operations, Program, Weights
from tokenlane.engine.batch import Batch
from tokenlane.engine.blocks import BLOCK_TOKENS
from tokenlane.engine.kernels import binding
from tokenlane.engine.kernels.binding import PANEL
from tokenlane.pipeline.errors import ConfigError

_FORMATS = (torch.bfloat16, torch.float16, torch.float32)  # in the order of `Format`


class NativeBackend:
    name = "native AVX2"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self) -> None:
        self._library = binding.load_library()
        self._arena = Arena()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Weights:
        """Into panels, [outputs / PANEL, inputs, PANEL], without changing any value."""
        if weight.dtype not in _FORMATS:
            weight = weight.float()
        if padding := -len(weight) % PANEL:
            weight = functional.pad(weight, (0, 0, 0, padding))
        inputs = weight.shape[1]
        panels = self._arena.zeros((len(weight) // PANEL, inputs, PANEL), weight.dtype)
        if weight.dtype == torch.bfloat16:  # see `widen` in simd.h
            halves = weight.reshape(-1, 2, PANEL // 2, inputs)
            for half in range(2):
                panels[:, :, half::2] = halves[:, half].transpose(1, 2)
        else:
            panels.copy_(weight.reshape(-1, PANEL, inputs).transpose(1, 2))
        return Weights(panels, None if bias is None else functional.pad(bias.float(), (0, padding)))

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        column = ids % PANEL
        if weights.data.dtype == torch.bfloat16:
            column = column % (PANEL // 2) * 2 + column // (PANEL // 2)
        return weights.data[ids // PANEL, :, column]

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * (spec.key_size + _whole_panels(spec.value_size)) * 2

    def allocate_cache(self, spec: AttentionSpec, blocks: int) -> LayerCache:
        if max(spec.key_size, spec.value_size) > binding.MAX_HEAD_SIZE:
            raise ConfigError(
                f"the native kernels take attention heads of up to {binding.MAX_HEAD_SIZE}; "
                "set `kernels: torch` for this model"
            )
        keys = (blocks, spec.kv_heads, spec.key_size, BLOCK_TOKENS)
        values = (blocks, spec.kv_heads, BLOCK_TOKENS, _whole_panels(spec.value_size))
        return LayerCache(spec, *(self._arena.zeros(s, torch.float16) for s in (keys, values)))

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
                self._library.tokenlane_run(operations, len(operations), layout, threads)

        return run


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[ctypes.Structure] = []
        self.capacity = 1 << 62
        self._tensors: list[Tensor] = []

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None:
        if weights.data.shape != (_whole_panels(out.shape[1]) // PANEL, x.shape[1], PANEL):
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


def _whole_panels(columns: int) -> int:
    return columns + -columns % PANEL
