"""Moving a step's numbers between host and device, in copies that nobody waits for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu

_FIRST_SIZE = 1 << 16  # Pinning memory makes the host wait, so the buffers should seldom grow.


class Upload:
    """What it sends serves all work that is launched before it sends again."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, size: int = _FIRST_SIZE) -> None:
        self._gpu, self._dtype = gpu, dtype
        self._wait: Callable[[], None] = lambda: None
        self._allocate(size)

    def send(self, values: Sequence[float]) -> Tensor:
        source = self.reserve(len(values))
        self._numbers[: len(values)] = values
        return self.send_reserved(source)

    def reserve(self, size: int) -> Tensor:
        """Pinned memory to fill, and then to give to `send_reserved`."""
        self._wait()  # The last copy may still be queued, and reads the host's buffer when it runs.
        self._wait = lambda: None
        if size > len(self._numbers):
            self._allocate(2 * size)
        return self._host[:size]

    def send_reserved(self, source: Tensor) -> Tensor:
        target = self.on_device[: source.shape[0]]
        self._wait = self._gpu.begin_copy(target, source)
        return target

    def _allocate(self, size: int) -> None:
        on_device = torch.empty(size, dtype=self._dtype, device=self._gpu.device)
        self._host, self.on_device = self._gpu.host_buffer(size, self._dtype), on_device
        self._numbers = self._host.numpy()


class Download:
    """One download must be waited for before the next begins."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self._gpu = gpu
        self._host = gpu.host_buffer(_FIRST_SIZE, dtype)

    def begin(self, values: Tensor) -> Callable[[], list[Any]]:
        """Of one dimension. Returns what waits for them."""
        if (size := values.shape[0]) > self._host.shape[0]:
            self._host = self._gpu.host_buffer(2 * size, self._host.dtype)
        arrived = self._host[:size]
        wait = self._gpu.begin_copy(arrived, values)

        def finish() -> list[Any]:
            wait()
            return arrived.tolist()

        return finish
