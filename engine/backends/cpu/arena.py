"""CPU memory in huge pages, which spare the kernels a TLB miss every 4 KiB."""

import math
import mmap
from contextlib import suppress

import torch

_REGION_BYTES = 1 << 28
_ALIGNMENT = 64


class Arena:
    """Hands out zeroed tensors that take no memory until they are written to."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Not every system has huge pages.
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
