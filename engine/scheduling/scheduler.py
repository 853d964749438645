"""Chooses the tokens of each step. Prefill and decode draw on one budget."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.pipeline.executor import Statistics

# While some sequences decode, a step takes in only as much of others' prompts as fits this time.
_PAUSE_SECONDS = 0.04
_LEAST_STEP_TOKENS = 32  # With fewer, reading the weights would take most of a CPU's time.
_LEAST_PROMPT_TOKENS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """The most that one step may hold."""

    tokens: int
    sequences: int
    logit_rows: int  # at least `sequences`


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence gives up its own."""

    def __init__(
        self,
        pool: BlockPool,
        budget: Budget,
        *,
        prefix_caching: bool = True,
        whole_prompts: bool = False,
        drafter: Drafter | None = None,
        on_release: Callable[[int], None] = lambda sequence_id: None,
    ) -> None:
        self.pool = pool
        self.budget = budget
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.costs = StepCosts()
        self._drafter = drafter
        self._queue_seconds: list[float] = []
        self._reported_preemptions = 0
        self._prefix_caching = prefix_caching
        self._whole_prompts = whole_prompts
        self._on_release = on_release
        self._free_indexes = list(reversed(range(budget.sequences)))
        self._admissions = count(1)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Only the newest running sequence can be mid-prompt, so decoding is served first."""
        chunks: list[Chunk] = []
        served: list[Sequence] = []
        tokens, logit_rows = self.budget.tokens, self.budget.logit_rows
        running, preemptions, seen = self.running, self.preemptions, 0
        if decoding := len(running) - (bool(running) and not running[-1].decoding):
            timely = self.costs.rows_within(_PAUSE_SECONDS)
            tokens = min(tokens, max(timely, _LEAST_STEP_TOKENS, decoding + _LEAST_PROMPT_TOKENS))
        while tokens > 0 and logit_rows > 0:
            if seen == len(running) and (self.preemptions > preemptions or not self._admit()):
                break
            sequence, seen = running[seen], seen + 1
            pending = sequence.pending
            if sequence.awaits_grammar:
                continue
            if pending and sequence.generated + pending >= sequence.request.max_tokens:
                continue  # The step in flight may finish it.
            length = len(sequence.tokens) + pending
            if len(sequence.blocks) * BLOCK_TOKENS < length and not self._grow(sequence, length):
                break
            chunk = _pending_chunk(sequence) if pending else self._cut(sequence, tokens, logit_rows)
            chunks.append(chunk)
            served.append(sequence)
            tokens -= chunk.end - chunk.start
            logit_rows -= chunk.logit_rows
        if self._drafter and chunks and seen <= decoding:
            drafts = self._drafter.draft(served, min(tokens, logit_rows), self.costs)
            for place, draft in drafts.items():
                self._add_draft(chunks[place], served[place], draft)
        return chunks

    def confirm(self, sequence: Sequence) -> None:
        """After sampling. The cache holds all but its newest token, and then rejected drafts."""
        if sequence.blocks:  # Or it was preempted while its step ran.
            sequence.computed = len(sequence.tokens) - 1
            if sequence.computed >= (sequence.published + 1) * BLOCK_TOKENS:
                self._publish(sequence)

    def resume(self, sequence: Sequence) -> None:
        """After it has waited for a grammar. A device may have counted drafts that it dropped."""
        sequence.awaits_grammar, sequence.admission = False, next(self._admissions)

    def take_statistics(self) -> Statistics:
        waits, self._queue_seconds = tuple(self._queue_seconds), []
        preemptions = self.preemptions - self._reported_preemptions
        self._reported_preemptions = self.preemptions
        usage = 1 - self.pool.free / self.pool.capacity
        return Statistics(len(self.running), len(self.waiting), usage, preemptions, waits)

    def start_over(self) -> None:
        """After a failed step nothing in the cache can be trusted."""
        while self.running:
            self._preempt_newest()
        self.pool.forget_prefixes()

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.budget.sequences:
            return False
        sequence = self.waiting[0]
        reusable = sequence.first_logit_position // BLOCK_TOKENS if self._prefix_caching else 0
        hits = self.pool.find(map(sequence.block_key, range(reusable)))
        # Room for the whole prompt, or a long one could be preempted again and again.
        if blocks_for(len(sequence.tokens)) - sum(map(self.pool.is_held, hits)) > self.pool.free:
            return False
        for block in hits:
            self.pool.share(block)
        sequence.blocks = hits
        sequence.index, sequence.admission = self._free_indexes.pop(), next(self._admissions)
        sequence.published = len(hits)
        sequence.computed = len(hits) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._queue_seconds.append(time.monotonic() - sequence.arrived)
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """False if the sequence itself had to be preempted."""
        while len(sequence.blocks) < blocks_for(length):
            if self.pool.free:
                sequence.blocks.append(self.pool.take())
            elif self._preempt_newest() is sequence:
                return False
        return True

    def _cut(self, sequence: Sequence, tokens: int, logit_rows: int) -> Chunk:
        start, first_logit = sequence.computed, sequence.first_logit_position
        end = len(sequence.tokens)
        if not self._whole_prompts:
            end = min(end, start + tokens, first_logit + logit_rows)
        for placed in sequence.images:
            if placed.image.bidirectional and placed.start < end < placed.end:
                end = placed.end  # Its tokens need each other, so the budget must stretch.
        sequence.computed = end
        # Before the step runs: attention writes all keys before it reads any, so a sequence
        # admitted into this same step can already share them.
        self._publish(sequence)
        rows = max(end - first_logit, 0)
        return Chunk(
            sequence.id, sequence.tokens, start, end, sequence.blocks, rows, sequence.images,
            sequence.index,
        )  # fmt: skip

    def _add_draft(self, chunk: Chunk, sequence: Sequence, draft: list[int]) -> None:
        """Drafts take only free blocks: they preempt nobody."""
        length = len(sequence.tokens) + sequence.pending
        chunk.draft = draft[: (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS - length]
        chunk.end += len(chunk.draft)
        chunk.logit_rows += len(chunk.draft)
        self._grow(sequence, length + len(chunk.draft))

    def _publish(self, sequence: Sequence) -> None:
        while self._prefix_caching and sequence.published < sequence.computed // BLOCK_TOKENS:
            index = sequence.published
            self.pool.publish(sequence.blocks[index], sequence.block_key(index))
            sequence.published += 1

    def _preempt_newest(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0
        self._free_indexes.append(sequence.index)
        self._on_release(sequence.id)


def _pending_chunk(sequence: Sequence) -> Chunk:
    start = len(sequence.tokens)
    return Chunk(
        sequence.id, sequence.tokens, start, start + 1, sequence.blocks, 1, sequence.images,
        sequence.index, True,
    )  # fmt: skip
