"""Moving a step's arrays between host and device, in one copy each way that nobody waits for."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu

Arrays = Mapping[str, NDArray[Any]]

_ALIGNMENT = 16  # Triton would compile another kernel for a pointer with less.


class Upload:
    """An array's address on the device depends only on the sizes of the arrays before it."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        self._wait: Callable[[], None] = lambda: None
        self._allocate(size)

    def fits(self, arrays: Arrays) -> bool:
        """If not, sending them moves the buffers."""
        return _size(arrays) <= len(self._host)

    def send(self, arrays: Arrays) -> dict[str, Tensor]:
        """The tensors serve all work that is queued before the next call."""
        self._wait()  # The last copy may still be queued, and reads the host's buffer when it runs.
        if not self.fits(arrays):
            self._allocate(2 * _size(arrays))
        tensors, start = {}, 0
        for name, array in arrays.items():
            part, dtype = slice(start, start + array.nbytes), getattr(torch, array.dtype.name)
            self._bytes[part] = array.ravel().view(np.uint8)
            tensors[name] = self._device[part].view(dtype).view(array.shape)
            start += _aligned(array.nbytes)
        self._wait = self._gpu.begin_copy(self._device[:start], self._host[:start])
        return tensors

    def _allocate(self, size: int) -> None:
        device = torch.empty(_aligned(size), dtype=torch.uint8, device=self._gpu.device)
        self._host, self._device = self._gpu.host_buffer(len(device)), device
        self._bytes = self._host.numpy()


class Download:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        self._host = gpu.host_buffer(size)

    def begin(self, tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, list[Any]]]:
        """Returns what waits for them as lists. That must be called before the next download."""
        # fp64 holds every id and every fp32 exactly.
        joined = torch.cat([tensor.flatten().double() for tensor in tensors.values()])
        if joined.nbytes > len(self._host):
            self._host = self._gpu.host_buffer(2 * joined.nbytes)
        arrived = self._host[: joined.nbytes].view(torch.float64)
        wait = self._gpu.begin_copy(arrived, joined)

        def finish() -> dict[str, list[Any]]:
            wait()
            parts = arrived.split([tensor.numel() for tensor in tensors.values()])
            return {
                name: part.view(tensor.shape).to(tensor.dtype).tolist()
                for (name, tensor), part in zip(tensors.items(), parts, strict=True)
            }

        return finish


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _size(arrays: Arrays) -> int:
    return sum(_aligned(array.nbytes) for array in arrays.values())
