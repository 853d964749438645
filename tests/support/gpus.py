"""The CPU in place of a GPU."""

import os
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from huggingface_hub import snapshot_download
from torch.utils._python_dispatch import TorchDispatchMode

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.operands import Weights
from tokenlane.engine.backends.scaling import Scaling, dequantize, quantize_in_rows

_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh")


def real_model():
    """The folder of a small one, which a machine with no network is told."""
    return os.environ.get("TOKENLANE_TEST_GPU_MODEL") or snapshot_download(
        "EleutherAI/pythia-14m", allow_patterns=["*.json", "*.safetensors"]
    )


def packed_weights(kind, *shape, dtype=torch.float32, device="cpu", bias=False):
    """Random ones, and the fp32 matrix and bias that they stand for."""
    matrix = (torch.randn(shape) / shape[-1] ** 0.5).to(device, dtype)
    added = torch.randn(shape[:-1]).to(device, dtype) if bias else None
    weights = Weights(matrix, added)
    if kind != "plain":
        codes, scaling = quantize_in_rows(
            matrix, {"table": "int4", "fp8 groups": "fp8"}.get(kind, kind)
        )
        if kind in ("table", "fp8 groups"):  # as in NVFP4, and in FP8 with a scale for each block
            group, table = (16, torch.randn(16).to(device)) if kind == "table" else (128, None)
            scales = (0.5 + torch.rand(*shape[:-1], -(-shape[-1] // group))).to(device)
            scaling = Scaling(shape[-1], group, scales * scaling.scales[..., :1], table=table)
        weights, matrix = Weights(codes, added, scaling=scaling), dequantize(codes, scaling)
    return weights, matrix.float(), added.float() if bias else torch.zeros_like(matrix[..., 0])


def relative_error(ours, expected):
    """That of the worst row."""
    return ((ours.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def without_waiting(gpu):
    """Fails whatever makes the host wait for the device."""
    return NoWaiting() if isinstance(gpu, SimulatedGpu) else _synchronizing_refused()


@contextmanager
def _synchronizing_refused():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class NoWaiting(TorchDispatchMode):
    """Refuses what makes the host wait on CUDA: reading a value, and a tensor made from a list."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or it would take seconds to import.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in _WAITING, operation
        return operation(*args, **kwargs or {})


class SimulatedGpu(Gpu):
    """Holds its users to the rules that a real one would punish only now and then."""

    def __init__(self, memory=1 << 22):
        self.device, self.memory = torch.device("cpu"), memory
        self._pinned = []

    def host_buffer(self, size, dtype):
        self._pinned.append(
            torch.full((size * dtype.itemsize,), 0xFF, dtype=torch.uint8).view(dtype)
        )
        return self._pinned[-1]

    def begin_copy(self, target, source):
        sent = source.clone()
        if self._is_pinned(target):  # Nothing arrives until it is waited for.
            return lambda: target.copy_(sent)
        assert self._is_pinned(source)
        target.copy_(source)

        def wait():
            assert np.array_equal(source.numpy(), sent.numpy()), "overwritten before it was sent"

        return wait

    def synchronize(self):
        pass

    def capture(self, work):
        """Like a graph, it then sees new values only through the tensors that it already has."""
        with NoWaiting():
            work()
        return work

    def memory_to_spare(self, work):
        work()
        return self.memory

    def _is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(address == buffer.data_ptr() for buffer in self._pinned)


def mend_interpreter(monkeypatch):
    """Triton's interpreter multiplies bf16 as integers, and truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, cast, patch_tensor = builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor

    def widened(x):
        if x.dtype.scalar == tl.bfloat16:
            return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return handle(x.data.astype(np.float32), tl.float32)

    def rounding_cast(self, x, wanted):
        if (x.dtype.scalar, wanted.scalar) == (tl.bfloat16, tl.float32):
            return widened(x)
        if (x.dtype.scalar, wanted.scalar) == (tl.float32, tl.bfloat16):
            bits = np.ascontiguousarray(x.data).view(np.uint32)
            rounded = np.where(np.isnan(x.data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
            return handle(rounded.astype(np.uint16), tl.bfloat16)
        return cast(self, x, wanted)

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        # Triton 3.6 calls `int` on an array, which NumPy has refused since 2.4.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )
    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index)

    # Most of its time would go to computing overflow checks that it then ignores, and to patching
    # the language again at each call within a kernel.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    patch_language = interpreter._patch_lang
    whole_language = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    monkeypatch.setattr(interpreter, "_patch_lang", lambda _: patch_language(whole_language))
    monkeypatch.setattr(
        interpreter.InterpretedFunction,
        "__call__",
        lambda self, *args, **options: self.rewrite()(*args, **options),
    )
