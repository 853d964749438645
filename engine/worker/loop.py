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

from tokenlane.engine.grammar.worker.cues import ToolCues
from tokenlane.engine.grammar.worker.loading import MatcherLoader
from tokenlane.engine.local.messages import (
    Abort,
    Compiling,
    ForgetGrammar,
    ForgetImage,
    NewImage,
    NextGrammar,
    Outputs,
    Submit,
)
from tokenlane.engine.models.base import Runner
from tokenlane.engine.sampling.sampler import Sampler, score
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.engine.vision.worker.encoder import VisionEncoder
from tokenlane.engine.vision.worker.placed import EncodedImage, PlacedImage
from tokenlane.pipeline.executor import GenerationRequest, Statistics

if TYPE_CHECKING:
    from tokenlane.engine.grammar.worker.matching import Grammars, Matcher

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.001  # between looks for a grammar, while nothing else can run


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
        self._matchers = MatcherLoader(grammars) if grammars else None
        self._sequences: dict[int, Sequence] = {}
        self._images: dict[bytes, EncodedImage] = {}
        # Not yet given to the scheduler, for want of their images or their grammar.
        self._unready: dict[int, Sequence] = {}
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
            case Submit():
                self._submit(message)
            case NextGrammar(sequence_id, grammar) if self._matchers:
                self._matchers.begin(self._sequences.get(sequence_id), grammar)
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
        self._enter(Sequence(sequence_id, request, matcher, images))

    def _submit(self, message: Submit) -> None:
        images = [PlacedImage(self._images[each.key], each.positions) for each in message.images]
        sequence = Sequence(message.id, message.request, None, images)
        if message.grammar and self._grammars and self._matchers:
            self._matchers.begin(sequence, message.grammar)
            if message.cues:
                sequence.cues = ToolCues(message.cues, self._grammars.vocabulary.tokens)
        self._enter(sequence)

    def _enter(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = self._unready[sequence.id] = sequence
        self._pass_on([sequence])

    def _pass_on(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not (sequence.awaits_grammar or any(x.image.pending for x in sequence.images)):
                self.scheduler.add(self._unready.pop(sequence.id))

    def remove(self, sequence_id: int) -> None:
        """An abort may cross with the sequence's end, so an unknown id is no fault."""
        if sequence := self._sequences.pop(sequence_id, None):
            sequence.ended = True
            self._suspects.discard(sequence_id)
            if not self._unready.pop(sequence_id, None):
                self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> Outputs:
        outputs = Outputs()
        for sequence, fault in self._matchers.finished() if self._matchers else ():
            self.scheduler.resume(sequence)
            if fault:
                self._fail(sequence.id, fault, outputs)
        encoded = bool(self._unready) and self._encode_some(outputs)
        self._pass_on(list(self._unready.values()))
        had_step = self._in_flight is not None
        if not self._advance(outputs):
            self._encode_after = 0
            if self._sequences and not (encoded or had_step):
                time.sleep(_IDLE_SECONDS)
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

    def _encode_some(self, outputs: Outputs) -> bool:
        """False if there was nothing to encode now."""
        unencoded = ((s, x.image) for s in self._unready.values() for x in s.images)
        found = next((pair for pair in unencoded if pair[1].pending), None)
        if not (found and self._vision) or (started := time.monotonic()) < self._encode_after:
            return False
        first, image = found
        try:
            self._vision.advance(image)
        except Exception as error:
            logger.error("An image could not be encoded", exc_info=error)
            self._check_device()
            self._fail(first.id, f"the vision encoder raised {type(error).__name__}", outputs)
        # One call can take as long as a hundred steps, so sequences that run get equal time.
        self._encode_after = 2 * time.monotonic() - started
        return True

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
            if sequence.awaits_grammar:  # since the step before
                self.scheduler.take_back(sequence)
                continue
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
            if constrained := sequence.matcher and sequence.matcher.dead_end():
                outputs.dead_ends.append(sequence.id)
            self._fail(sequence.id, constrained or "no token is possible", outputs)
        elif verifier.finish_reason:
            self.remove(sequence.id)
        elif sequence.awaits_grammar and sequence.cues:
            outputs.wanted_tools.append((sequence.id, sequence.cues.wanted))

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
