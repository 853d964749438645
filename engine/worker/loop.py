"""The engine loop: schedule a step, launch it, collect it.

A CPU collects each step at once. A GPU overlaps: a step's forward pass is launched before the one
before it is collected, and takes that one's tokens from the device's memory. While it runs, the
host reads those tokens, and launches the new step's sampling with exact masks and penalties.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from tokenlane.engine.local.messages import (
    Abort,
    Compiling,
    ForgetGrammar,
    ForgetImage,
    NewImage,
    Outputs,
    Submit,
)
from tokenlane.engine.models.base import Runner
from tokenlane.engine.sampling.sampler import Sampler, score
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.engine.vision.encoder import VisionEncoder
from tokenlane.engine.vision.placed import EncodedImage, PlacedImage
from tokenlane.pipeline.executor import GenerationRequest, Statistics

if TYPE_CHECKING:
    from tokenlane.engine.grammar.matching import Grammars, Matcher

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _LaunchedStep:
    chunks: list[Chunk]
    verifiers: list[DraftVerifier]
    finish_sampling: Callable[[], None]
    started: float


class Engine:
    """Runs one model's sequences. A fault fails only the sequence that causes it."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        sampler: Sampler,
        grammars: "Grammars | None" = None,
        vision: VisionEncoder | None = None,
        *,
        overlap: bool = False,
        check_device: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_device` raises if the device is lost, which ends the worker."""
        self.runner = runner
        self._sampler, self._overlap, self._check_device = sampler, overlap, check_device
        self._in_flight: _LaunchedStep | None = None
        self._collected_at = 0.0
        self._steps = self._overlapped_steps = 0  # since the last statistics
        self.scheduler = scheduler
        self._grammars, self._vision = grammars, vision
        self._sequences: dict[int, Sequence] = {}
        self._images: dict[bytes, EncodedImage] = {}
        self._awaiting_images: dict[int, Sequence] = {}  # not yet given to the scheduler
        self._encode_after = 0.0
        # Those of a failed step. They run alone until it is clear which one is at fault.
        self._suspects: set[int] = set()
        self._threads = torch.get_num_threads()

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight)

    def take_statistics(self) -> Statistics:
        counts = {"steps": self._steps, "overlapped_steps": self._overlapped_steps}
        self._steps = self._overlapped_steps = 0
        return replace(self.scheduler.take_statistics(), **counts)

    def handle(self, message: object) -> None:
        match message:
            case Submit(sequence_id, request, grammar, placements):
                grammars = self._grammars
                matcher = (
                    grammars.matcher(grammar, request.stop_token_ids)
                    if grammars and grammar
                    else None
                )
                images = [
                    PlacedImage(self._images[each.key], each.positions) for each in placements
                ]
                self.add(sequence_id, request, matcher, images)
            case Abort(sequence_id):
                self.remove(sequence_id)
            case Compiling(count):
                torch.set_num_threads(max(self._threads - count, 1))
            case NewImage(key) if self._vision:
                self._images[key] = self._vision.receive(message)
            case ForgetGrammar(key) if self._grammars:
                self._grammars.forget(key)
            case ForgetImage(key):
                del self._images[key]

    def add(
        self,
        sequence_id: int,
        request: GenerationRequest,
        matcher: "Matcher | None" = None,
        images: list[PlacedImage] | None = None,
    ) -> None:
        sequence = self._sequences[sequence_id] = Sequence(sequence_id, request, matcher, images)
        if any(placed.image.pending for placed in sequence.images):
            self._awaiting_images[sequence_id] = sequence
        else:
            self.scheduler.add(sequence)

    def remove(self, sequence_id: int) -> None:
        """An abort may cross with the sequence's end, so an unknown id is no fault."""
        sequence = self._sequences.pop(sequence_id, None)
        if sequence and not self._awaiting_images.pop(sequence_id, None):
            sequence.ended = True
            self.scheduler.remove(sequence)
            self._suspects.discard(sequence_id)

    @torch.inference_mode()
    def step(self) -> Outputs:
        outputs = Outputs()
        if self._awaiting_images and time.monotonic() >= self._encode_after:
            self._encode_some(outputs)
        if not self._advance(outputs):
            self._encode_after = 0
        return outputs

    def _advance(self, outputs: Outputs) -> bool:
        """False if there was nothing to run."""
        if not (chunks := self.scheduler.schedule()):
            self._collect_step(outputs)
            return False
        overlap = self._overlap and not self._suspects
        alone = self._suspects and any(chunk.sequence_id in self._suspects for chunk in chunks)
        for group in [[chunk] for chunk in chunks] if alone else [chunks]:
            if not (self._launch_step(group, outputs) and (overlap or self._collect_step(outputs))):
                break
        return True

    def _encode_some(self, outputs: Outputs) -> None:
        assert self._vision is not None
        first, started = next(iter(self._awaiting_images.values())), time.monotonic()
        try:
            self._vision.advance(next(x.image for x in first.images if x.image.pending))
        except Exception as error:
            logger.error("An image could not be encoded", exc_info=error)
            self._fail(first.id, f"the vision encoder raised {type(error).__name__}", outputs)
        # One call can take as long as a hundred steps, so sequences that run get equal time.
        self._encode_after = 2 * time.monotonic() - started
        for sequence in list(self._awaiting_images.values()):
            if not any(placed.image.pending for placed in sequence.images):
                self.scheduler.add(self._awaiting_images.pop(sequence.id))

    def _launch_step(self, chunks: list[Chunk], outputs: Outputs) -> bool:
        """False if it failed, or the step before it did, which voids this one too."""
        started = time.perf_counter()
        self._steps += 1
        self._overlapped_steps += self._in_flight is not None
        try:
            logits = self.runner.forward(chunks)
            if not self._collect_step(outputs):
                return False
            verifiers = self._verifiers(chunks, logits)
            finish_sampling = self._sampler.launch(logits, verifiers)
        except Exception as error:
            self._collect_step(outputs)
            self._recover(chunks, error, outputs)
            return False
        for verifier in verifiers:
            sequence = verifier.sequence
            sequence.pending, sequence.pending_draft = 1 + len(verifier.draft), verifier.draft
        self._in_flight = _LaunchedStep(chunks, verifiers, finish_sampling, started)
        return True

    def _collect_step(self, outputs: Outputs) -> bool:
        """Of the step in flight, if there is one. False if it failed."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return True
        try:
            try:
                step.finish_sampling()
            finally:  # What a sequence has accepted must be sent, whatever another one's fault.
                for verifier in step.verifiers:
                    self._conclude(verifier, outputs)
        except Exception as error:
            self._recover(step.chunks, error, outputs)
            return False
        started, self._collected_at = max(step.started, self._collected_at), time.perf_counter()
        computed = sum([chunk.end - chunk.start for chunk in step.chunks])
        self.scheduler.costs.observe(computed, self._collected_at - started)
        return True

    def _verifiers(self, chunks: list[Chunk], logits: torch.Tensor) -> list[DraftVerifier]:
        """Of the sequences that have tokens to sample. Scores the prompts that asked for it."""
        verifiers, end = [], 0
        for chunk in chunks:
            start, end = end, end + chunk.logit_rows
            if (sequence := self._sequences.get(chunk.sequence_id)) is None:
                continue  # The step before has ended it.
            samples = chunk.pending or chunk.end >= len(sequence.tokens)
            first_sampled = end - 1 - len(chunk.draft) if samples else end
            if start < first_sampled:
                self._score_prompt(sequence, logits[start:first_sampled])
            if samples:
                verifiers.append(DraftVerifier(sequence, first_sampled, chunk.draft))
        return verifiers

    def _conclude(self, verifier: DraftVerifier, outputs: Outputs) -> None:
        sequence = verifier.sequence
        sequence.pending = 0
        if verifier.tokens:
            self._suspects.discard(sequence.id)
            self.scheduler.confirm(sequence)
            outputs.steps.append((sequence.id, verifier.step()))
        if verifier.stuck:
            constrained = sequence.matcher and sequence.matcher.fault
            self._fail(sequence.id, constrained or "no token is possible", outputs)
        elif verifier.finish_reason:
            self.remove(sequence.id)

    def _score_prompt(self, sequence: Sequence, logits: torch.Tensor) -> None:
        # In slices, since a model that takes prompts whole gives all their logits at once.
        for rows in logits.split(self.scheduler.budget.logit_rows):
            done = len(sequence.prompt_logprobs)
            ids = torch.tensor(sequence.tokens[done : done + len(rows)], device=rows.device)
            alternatives = [sequence.request.prompt_logprobs or 0] * len(rows)
            sequence.prompt_logprobs += score(rows, ids, alternatives)

    def _recover(self, chunks: list[Chunk], error: Exception, outputs: Outputs) -> None:
        logger.error("A step of %d sequences failed", len(chunks), exc_info=error)
        self._check_device()  # Lack of memory passes, but a fault in a kernel does not.
        present = self._sequences.keys() & {chunk.sequence_id for chunk in chunks}
        if len(chunks) > 1:
            self._suspects.update(present)
        elif present and isinstance(error, torch.OutOfMemoryError):
            self._fail(present.pop(), "the device ran out of memory", outputs)
        elif present:
            self._fail(present.pop(), f"the model raised {type(error).__name__}", outputs)
        self.scheduler.start_over()

    def _fail(self, sequence_id: int, reason: str, outputs: Outputs) -> None:
        outputs.failures.append((sequence_id, reason))
        self.remove(sequence_id)
