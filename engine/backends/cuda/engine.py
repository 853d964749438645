"""The model loop, a step ahead of its own results, so that the device never waits for the host.

A step's forward pass is queued before the tokens of the step before have come back: it takes them
from the device's memory. While it runs, the host reads those tokens, moves the grammars on, and
queues the new step's sampling with exact masks and penalties.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.backends.cuda.sampler import DeviceSampler, Draw
from tokenlane.engine.local.messages import Outputs
from tokenlane.engine.models.base import Runner
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.speculation.verifier import Turn
from tokenlane.engine.vision.encoder import VisionEncoder
from tokenlane.engine.worker.loop import Engine

if TYPE_CHECKING:
    from tokenlane.engine.grammar.matching import Grammars

# A draft must follow a known token, so the device waits for the host in a step that has any.
# That pays only with about this many guesses for each sequence.
_WORTHWHILE_GUESSES = 0.5


@dataclass(frozen=True, slots=True)
class _Flight:
    """A step that the device has been given."""

    chunks: list[Chunk]
    turns: list[Turn]
    draw: Draw
    started: float


class GpuEngine(Engine):
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        grammars: "Grammars | None",
        vision: VisionEncoder | None,
        backend: GpuBackend,
    ) -> None:
        super().__init__(runner, scheduler, grammars, vision)
        self._gpu, self._stager = backend.gpu, backend.stager
        self._sampler = DeviceSampler(backend.gpu)
        self._flight: _Flight | None = None
        self._in_doubt = False  # Then a step may be several runs, and each is read at once.

    @property
    def busy(self) -> bool:
        return super().busy or self._flight is not None

    def _advance(self, outputs: Outputs) -> bool:
        if not (self._flight and self._may_run_ahead(self._flight)):
            self._land(outputs)
            self._in_doubt = bool(self._suspects)
            return super()._advance(outputs)
        chunks: list[Chunk] = []
        try:
            with self._stand_ins(self._flight):
                chunks = self.scheduler.schedule(drafts=False)
                logits = self.runner.forward(chunks) if chunks else None
            if self._land(outputs, ahead=True) and logits is not None:
                self._take_off(chunks, logits, time.perf_counter())
        except Exception as error:
            self._land(outputs, ahead=True)
            self._recover(chunks, error, outputs)
        return bool(chunks)

    def _run(self, chunks: list[Chunk], outputs: Outputs) -> None:
        started = time.perf_counter()
        self._take_off(chunks, self.runner.forward(chunks), started)
        if self._in_doubt:
            self._read(outputs, ahead=False)

    def _may_run_ahead(self, flight: _Flight) -> bool:
        turns = flight.turns
        if not self.runner.paged or any(turn.draft for turn in turns):
            return False
        left = [turn.sequence.request.max_tokens - turn.sequence.generated for turn in turns]
        if left and (max(left) == 1 or min(left) == 0):  # Its token would lie past the context.
            return False
        # By the tokens before the one in flight, which is near enough.
        guesses = self.scheduler.count_guesses([t.sequence for t in turns if self._is_live(t)])
        return guesses < max(_WORTHWHILE_GUESSES * len(turns), 1)

    @contextmanager
    def _stand_ins(self, flight: _Flight) -> Iterator[None]:
        """For as long as it lasts, sequences end in a stand-in for the token that is in flight."""
        stand_ins = self._stager.stand_ins(flight.draw.ids)
        for turn, stand_in in zip(flight.turns, stand_ins, strict=False):
            turn.sequence.tokens.append(stand_in)
        try:
            yield
        finally:
            for turn in flight.turns:
                turn.sequence.tokens.pop()

    def _take_off(self, chunks: list[Chunk], logits: Tensor, started: float) -> None:
        turns = self._turns(chunks, logits)
        self._flight = _Flight(chunks, turns, self._sampler.begin(logits, turns), started)

    def _land(self, outputs: Outputs, *, ahead: bool = False) -> bool:
        """False if the step in flight failed, which voids the step after it too."""
        if flight := self._flight:
            try:
                self._read(outputs, ahead=ahead)
            except Exception as error:
                self._recover(flight.chunks, error, outputs)
                return False
        return True

    def _read(self, outputs: Outputs, *, ahead: bool) -> None:
        """`ahead`: the scheduler has moved on, and must not be set back to the end of this step."""
        flight, self._flight = self._flight, None
        assert flight is not None
        drawn = flight.draw.tokens()
        self._observe(flight.chunks, flight.started)
        for turn, tokens in zip(flight.turns, drawn, strict=True):
            if self._is_live(turn):
                for token in tokens:
                    if not turn.take(token):
                        break
                if turn.tokens and not ahead:
                    self.scheduler.confirm(turn.sequence)
                self._conclude(turn, outputs)

    def _is_live(self, turn: Turn) -> bool:
        return self._sequences.get(turn.sequence.id) is turn.sequence

    def _recover(self, chunks: list[Chunk], error: Exception, outputs: Outputs) -> None:
        # Lack of memory passes. A fault in a kernel does not, and ends the worker here.
        self._gpu.synchronize()
        super()._recover(chunks, error, outputs)
