"""These tests run on a CUDA device, or with TRITON_INTERPRET=1 on the CPU.

Triton reads that variable when it is imported, so they need a process of their own.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from support.gpus import SimulatedGpu, mend_interpreter
from tokenlane.engine.backends.cuda.device import Gpu


def pytest_configure():
    """transformers 5.17 would give its references' CPU tensors to flash-linear-attention."""
    if find_spec("fla"):
        sys.modules["fla"] = None
        for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
            import_module(f"transformers.models.{name}.modeling_{name}")
        del sys.modules["fla"]


@pytest.fixture
def gpu(monkeypatch):
    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET") == "1":
        mend_interpreter(monkeypatch)
        with np.errstate(over="ignore"):  # Kernels count on `exp` reaching infinity.
            yield SimulatedGpu()
    elif torch.cuda.is_available():
        yield Gpu(torch.device("cuda"))
    else:
        pytest.exit("torch finds no CUDA device. Without one, run `make test-kernels`.", 1)


class LoopCounter(int):
    """The interpreter counts in Python's integers, which kernels may take for tensors."""

    def to(self, dtype):
        return int(self)


@pytest.fixture
def chunkwise(monkeypatch):
    """Without a GPU to time them on, the library's kernels take their first configuration."""
    from triton.runtime import Autotuner

    pytest.importorskip("fla")
    module = import_module("tokenlane.engine.backends.cuda.kernels.chunkwise")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted or not torch.cuda.is_available():
        monkeypatch.setattr(Autotuner, "prune_configs", lambda self, _: self.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: 0)
        monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, tune: tune())
    for name in ("chunk_delta_h", "chunk_h") if interpreted else ():
        names = vars(import_module(f"fla.ops.common.{name}"))
        monkeypatch.setitem(names, "range", lambda *ends: map(LoopCounter, range(*ends)))
    return module
