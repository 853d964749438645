"""The loop for transcription: tenants' windows join a batch in turn, and gain a token each step."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tokenlane.engine.fair_queue import FairQueue, Lane
from tokenlane.engine.local.messages import Abort, Outputs, Transcribe
from tokenlane.engine.transcription.decoding import Decoding, WindowDecoder
from tokenlane.engine.transcription.whisper import WindowCache
from tokenlane.pipeline.executor import Statistics

logger = logging.getLogger(__name__)


class TranscriptionEngine:
    """A recording sends one window at a time, so long ones take turns with short ones."""

    def __init__(
        self, decoder: WindowDecoder, most_windows: int, check_device: Callable[[], None]
    ) -> None:
        """`check_device` raises if the device is lost, which ends the worker."""
        self._decoder, self._most, self._check_device = decoder, most_windows, check_device
        self._waiting: dict[int, tuple[Transcribe, float]] = {}  # with its arrival
        self._queue = FairQueue[Transcribe]()
        # Each with what it wants the decoder to read next.
        self._running: dict[int, tuple[Decoding, tuple[WindowCache, list[int]]]] = {}
        self._waits: list[float] = []
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def take_statistics(self) -> Statistics:
        waits, steps, self._waits, self._steps = tuple(self._waits), self._steps, [], 0
        return Statistics(len(self._running), len(self._waiting), queue_seconds=waits, steps=steps)

    def handle(self, message: object) -> None:
        if isinstance(message, Transcribe):
            self._waiting[message.id] = message, time.monotonic()
            self._queue.add(message)
        elif isinstance(message, Abort):
            if waiting := self._waiting.pop(message.id, None):
                self._queue.remove(waiting[0])
            self._running.pop(message.id, None)

    @torch.inference_mode()
    def step(self) -> Outputs:
        outputs = Outputs()
        if self._waiting and len(self._running) < self._most:
            (lane := min(self._queue.lanes, key=Lane.turn)).charge(1)
            self._admit(lane.waiting[0].id, outputs)
        if ids := list(self._running):
            self._steps += 1
            with self._failing(ids, outputs):
                logits = self._decoder.model.decode(
                    [wanted for _, wanted in self._running.values()]
                )
                for work_id, row in zip(ids, logits, strict=True):
                    with self._failing([work_id], outputs):
                        self._advance(work_id, row, outputs)
        return outputs

    def _admit(self, work_id: int, outputs: Outputs) -> None:
        message, arrival = self._waiting.pop(work_id)
        self._queue.remove(message)
        self._waits.append(time.monotonic() - arrival)
        with self._failing([work_id], outputs):
            decoding = self._decoder.decode(message.window)
            self._running[work_id] = decoding, next(decoding)

    def _advance(self, work_id: int, logits: Tensor, outputs: Outputs) -> None:
        decoding, _ = self._running[work_id]
        try:
            self._running[work_id] = decoding, decoding.send(logits)
        except StopIteration as finished:
            del self._running[work_id]
            outputs.windows.append((work_id, finished.value))

    @contextmanager
    def _failing(self, ids: Sequence[int], outputs: Outputs) -> Iterator[None]:
        """An error fails these windows, and no others."""
        try:
            yield
        except Exception as error:
            self._check_device()
            logger.error("A window failed", exc_info=error)
            for work_id in ids:
                self._running.pop(work_id, None)
                outputs.failures.append((work_id, f"the model raised {type(error).__name__}"))
