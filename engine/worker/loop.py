"""The model loop: schedule, run, sample."""

import logging
import time
from typing import TYPE_CHECKING

import torch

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
from tokenlane.engine.sampling import sampler
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import Turn
from tokenlane.engine.vision.encoder import VisionEncoder
from tokenlane.engine.vision.placed import EncodedImage, PlacedImage
from tokenlane.pipeline.executor import GenerationRequest, Statistics

if TYPE_CHECKING:
    from tokenlane.engine.grammar.matching import Grammars, Matcher

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        grammars: "Grammars | None" = None,
        vision: VisionEncoder | None = None,
        choose: sampler.Chooser = sampler.choose_with_torch,
    ) -> None:
        self.runner = runner
        self._choose = choose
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
        return bool(self._sequences)

    def take_statistics(self) -> Statistics:
        return self.scheduler.take_statistics()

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
        chunks = self.scheduler.schedule()
        if any(chunk.sequence_id in self._suspects for chunk in chunks):
            groups = [[chunk] for chunk in chunks]
        else:
            groups = [chunks] if chunks else []
        for group in groups:
            try:
                self._run(group, outputs)
            except Exception as error:
                self._recover(group, error, outputs)
                break
        return bool(chunks)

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

    def _run(self, chunks: list[Chunk], outputs: Outputs) -> None:
        started = time.perf_counter()
        logits = self.runner.forward(chunks)
        unfinished = turns = self._turns(chunks, logits)
        try:
            while unfinished:
                sequences, rows = [t.sequence for t in unfinished], [t.row for t in unfinished]
                tokens = sampler.sample(logits, sequences, rows, self._choose)
                unfinished = [
                    t for t, token in zip(unfinished, tokens, strict=True) if t.take(token)
                ]
        finally:  # What a sequence has taken must be sent, whatever another one's fault.
            for turn in (each for each in turns if each.tokens or each.stuck):
                if turn.tokens:
                    self.scheduler.confirm(turn.sequence)
                self._conclude(turn, outputs)
        self._observe(chunks, started)

    def _turns(self, chunks: list[Chunk], logits: torch.Tensor) -> list[Turn]:
        """Of the sequences that have tokens to sample. Scores the prompts that asked for it."""
        turns, end = [], 0
        for chunk in chunks:
            start, end = end, end + chunk.logit_rows
            # On a GPU, a sequence may have ended after this step began.
            if (sequence := self._sequences.get(chunk.sequence_id)) is None:
                continue
            sampled_rows = max(chunk.end + 1 - len(sequence.tokens), 0)
            if start < end - sampled_rows:
                self._score_prompt(sequence, logits[start : end - sampled_rows])
            if sampled_rows:
                draft = chunk.history[len(sequence.tokens) : chunk.end]
                turns.append(Turn(sequence, end - sampled_rows, draft))
        return turns

    def _observe(self, chunks: list[Chunk], started: float) -> None:
        computed = sum(chunk.end - chunk.start for chunk in chunks)
        self.scheduler.costs.observe(computed, time.perf_counter() - started)

    def _conclude(self, turn: Turn, outputs: Outputs) -> None:
        sequence = turn.sequence
        self._suspects.discard(sequence.id)
        if turn.tokens:
            outputs.steps.append((sequence.id, turn.step()))
        if turn.stuck:
            constrained = sequence.matcher and sequence.matcher.fault
            self._fail(sequence.id, constrained or "no token is possible", outputs)
        elif turn.finish_reason:
            self.remove(sequence.id)

    def _score_prompt(self, sequence: Sequence, logits: torch.Tensor) -> None:
        # In slices, since a model that takes prompts whole gives all their logits at once.
        for rows in logits.split(self.scheduler.budget.logit_rows):
            done = len(sequence.prompt_logprobs)
            ids = torch.tensor(sequence.tokens[done : done + len(rows)], device=rows.device)
            alternatives = [sequence.request.prompt_logprobs or 0] * len(rows)
            sequence.prompt_logprobs += sampler.score(rows, ids, alternatives)

    def _recover(self, chunks: list[Chunk], error: Exception, outputs: Outputs) -> None:
        logger.error("A step of %d sequences failed", len(chunks), exc_info=error)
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
