"""The operations on a GPU: Triton kernels that have passed their self-check, or else torch."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from tokenlane.engine.backends.base import Operations, Program
from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.scheduling.batch import Batch, Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.weights.quantized import Quantization
from tokenlane.engine.worker.notes import StartupNotes, summary

if TYPE_CHECKING:
    from tokenlane.engine.backends.cuda.staging import Stager

logger = logging.getLogger(__name__)

_TRIAL_SEQUENCES, _TRIAL_TOKENS = 2, 32  # Start-up's trials need this much, whatever the limits.


class GpuBackend(TorchBackend):
    """Weights and caches are in torch's layout, so it can fall back after they are loaded."""

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        notes: StartupNotes,
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(gpu.device, dtype, quantization)
        self.gpu, self._notes = gpu, notes
        self.stager: Stager | None = None  # None while it runs on torch's kernels

    def use_triton(self, budget: Budget, context_length: int) -> None:
        """Before any program is recorded."""
        try:
            # Imported here, so that a missing or broken Triton is one more reason to fall back.
            from tokenlane.engine.backends.cuda.libraries import Libraries
            from tokenlane.engine.backends.cuda.selfcheck import SelfCheck
            from tokenlane.engine.backends.cuda.staging import Stager

            self._check = SelfCheck(self.gpu, self.dtype)
            self._libraries = Libraries(
                self._check, self._notes, budget.tokens, self._raise_if_fatal
            )
            blocks = blocks_for(max(context_length, _TRIAL_TOKENS))
            stager = Stager(
                self.gpu, max(budget.sequences, _TRIAL_SEQUENCES), blocks, budget.tokens
            )
            stager.stage([Chunk(0, [0], 0, 1, [0], 1)])
        except Exception as error:
            self.fall_back(error)
        else:
            self.stager, self.name = stager, "Triton"

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        return self.stager.stage(chunks) if self.stager else super().stage(chunks)

    def record(self, describe: Callable[[Operations], None]) -> Program:
        plain = fused = super().record(describe)
        if self.stager:
            try:
                fused = self._fuse(describe)
            except Exception as error:
                self.fall_back(error)

        def run(rows: int, batch: Batch | None = None) -> None:
            if self.stager:
                fused(rows, batch)
            elif batch is None or isinstance(batch, PackedBatch):
                plain(rows, batch)
            else:  # It has fallen back in the middle of a step.
                plain(rows, self.stage(batch.chunks))

        return run

    def fall_back(self, error: Exception) -> None:
        """For every program, also those recorded before. Raises if torch would fare no better."""
        self._raise_if_fatal(error)
        self.stager, self.name = None, TorchBackend.name
        logger.warning("The Triton kernels failed", exc_info=error)
        self._notes.fall_back(
            "kernels",
            "falling back to torch, which is slower and has no graphs or overlap. "
            f"No Triton kernels: {summary(error)}",
        )

    def _fuse(self, describe: Callable[[Operations], None]) -> Program:
        from tokenlane.engine.backends.cuda import fusion

        launches = fusion.fuse(describe)
        for launch in launches:
            self._check.require(launch)
        return partial(fusion.run, [self._libraries.applied_to(each) for each in launches])

    def _raise_if_fatal(self, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        self.gpu.synchronize()
