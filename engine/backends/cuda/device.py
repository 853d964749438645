"""Every call that only CUDA has, so that tests can run all the rest on the CPU."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor


class Gpu:
    """All work goes to one stream, so the device does it in the order that it was asked for."""

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(self.device)  # Triton launches on the current one.
        # Encoders meet a new shape in nearly every batch, and cuDNN plans anew for each.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._capture_stream = torch.cuda.Stream()
        self._graph_pool = torch.cuda.graph_pool_handle()

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Pinned memory. A copy to or from any other would make the host wait."""
        return torch.empty(size, dtype=dtype, pin_memory=True)

    def begin_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Returns what waits for its end. Until then the host must leave both tensors alone."""
        target.copy_(source, non_blocking=True)
        done = torch.cuda.Event()
        done.record()
        return done.synchronize

    def synchronize(self) -> None:
        """Raises if a kernel has faulted, after which this process cannot use the device again."""
        torch.cuda.synchronize()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Returns what replays it. Graphs share scratch memory: keep nothing that it allocates."""
        graph = torch.cuda.CUDAGraph()
        self.synchronize()
        # This also restores the stream after a failed capture, which `torch.cuda.graph` does not.
        with torch.cuda.stream(self._capture_stream):
            work()  # Kernels must be loaded, and cuBLAS must have its workspace for this stream.
            with torch.cuda.graph(graph, pool=self._graph_pool, stream=self._capture_stream):
                work()
        return graph.replay

    def memory_to_spare(self, work: Callable[[], None]) -> int:
        """The bytes that stay free while `work` runs."""
        torch.cuda.reset_peak_memory_stats()
        work()
        self.synchronize()
        gc.collect()
        torch.cuda.empty_cache()
        passing = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return max(torch.cuda.mem_get_info()[0] - passing, 0)
