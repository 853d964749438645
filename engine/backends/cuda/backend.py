"""The operations on a GPU: Triton kernels that have passed their self-check, or else torch."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from tokenlane.engine.backends.base import Operations, Program
from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.staging import StagedBatch, Stager, lay_out
from tokenlane.engine.backends.cuda.transfer import Upload
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.scheduling.batch import Batch, Chunk

if TYPE_CHECKING:
    from tokenlane.engine.backends.cuda.selfcheck import SelfCheck

logger = logging.getLogger(__name__)

_UPLOAD_BYTES = 1 << 22


class GpuBackend(TorchBackend):
    """Weights and caches are in torch's layout, so it can fall back after they are loaded."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, notes: list[str], *, triton: bool) -> None:
        super().__init__(gpu.device, dtype)
        self.gpu, self.stager, self.triton = gpu, Stager(), triton
        self.name = "Triton" if triton else TorchBackend.name
        self._notes = notes
        self._upload = Upload(gpu, _UPLOAD_BYTES)
        self._check: SelfCheck | None = None

    def stage(self, chunks: Sequence[Chunk]) -> StagedBatch:
        return self.stager.send(chunks, lay_out(chunks), self._upload)

    def record(self, describe: Callable[[Operations], None]) -> Program:
        plain = fused = super().record(describe)
        if self.triton:
            try:
                fused = self._fuse(describe)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.fall_back(error)

        def run(rows: int, batch: Batch | None = None) -> None:
            (fused if self.triton else plain)(rows, batch)

        return run

    def fall_back(self, error: Exception) -> None:
        """For every program, also those recorded before."""
        self.triton, self.name = False, TorchBackend.name
        note = f"falling back to torch, which is slower. No Triton kernels: {summary(error)}"
        self._notes.append(note)
        logger.debug("The Triton kernels failed", exc_info=error)

    def _fuse(self, describe: Callable[[Operations], None]) -> Program:
        # Imported here, so that a missing or broken Triton is one more reason to fall back.
        from tokenlane.engine.backends.cuda import fusion
        from tokenlane.engine.backends.cuda.selfcheck import SelfCheck

        self._check = self._check or SelfCheck(self.device, self.dtype)
        launches = fusion.fuse(describe)
        for launch in launches:
            self._check.require(launch)
        return partial(fusion.run, launches)


def summary(error: BaseException) -> str:
    """One line. Triton's own errors quote pages of source, and leave the reason to their cause."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
