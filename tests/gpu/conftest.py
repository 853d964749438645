"""These tests run on a CUDA device, or with TRITON_INTERPRET=1 on the CPU.

Triton reads that variable when it is imported, so they need a process of their own.
"""

import os

import numpy as np
import pytest
import torch

from support.gpus import SimulatedGpu, mend_interpreter
from tokenlane.engine.backends.cuda.device import Gpu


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
