"""Chooses the tokens of each step. Prefill and decode draw on one budget."""

import sys
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.scheduling.states import StateSlots
from tokenlane.engine.scheduling.windows import WindowBlocks
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.pipeline.executor import Statistics

# While some sequences decode, a step takes in only as much of others' prompts as fits this time.
_PAUSE_SECONDS = 0.04
_LEAST_STEP_TOKENS = 32  # With fewer, reading the weights would take most of a CPU's time.
_LEAST_PROMPT_TOKENS = 16
_BACKGROUND_SLOWDOWN = 1.15  # how much longer a step may take for the background rows in it


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """The most that one step may hold."""

    tokens: int
    sequences: int
    logit_rows: int  # at least `sequences`
    stretch: int = 0  # more tokens, to take in an image whose tokens need each other

    @property
    def rows(self) -> int:
        return self.tokens + self.stretch


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence gives up its own.

    Background sequences stand behind all others, both among the waiting and among the running.
    """

    def __init__(
        self,
        pool: BlockPool,
        budget: Budget,
        *,
        prefix_caching: bool = True,
        whole_prompts: bool = False,
        drafter: Drafter | None = None,
        on_release: Callable[[int], None] = lambda sequence_id: None,
        windows: WindowBlocks | None = None,
        states: StateSlots | None = None,
        switch_length: int | None = None,
    ) -> None:
        self.pool, self.windows, self.states = pool, windows, states
        self._keepers: list[WindowBlocks | StateSlots] = [x for x in (windows, states) if x]
        self._pools = [pool, *(keeper.pool for keeper in self._keepers)]
        self._switch_length = switch_length or sys.maxsize
        self.budget = budget
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.costs = StepCosts()
        self._drafter = drafter
        self._short_of_blocks = False  # Then this step admits nobody more.
        self._queue_seconds: list[float] = []
        self._reported_preemptions = 0
        self._prefix_caching = prefix_caching
        self._whole_prompts = whole_prompts
        self._on_release = on_release
        self._free_indexes = list(reversed(range(budget.sequences)))
        self._admissions = count(1)

    def add(self, sequence: Sequence) -> None:
        if self.waiting and self.waiting[-1].background and not sequence.background:
            self.waiting.insert(_live_count(self.waiting), sequence)
        else:
            self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Only the newest sequence of a kind can be mid-prompt, so decoding is served first."""
        chunks: list[Chunk] = []
        served: list[Sequence] = []
        running, seen, self._short_of_blocks = self.running, 0, False
        decoding = self._decoding()
        tokens = budget = self._step_tokens(decoding)
        logit_rows, in_background = self.budget.logit_rows, False
        while tokens > 0 and logit_rows > 0:
            if (seen == len(running) or running[seen].background) and not self._reach(seen):
                break
            if running[seen].background and not in_background:
                in_background = True
                tokens = min(tokens, self._spare_rows(budget - tokens)) if chunks else tokens
            sequence, seen = running[seen], seen + 1
            pending = sequence.pending
            if sequence.awaits_grammar:
                continue
            if pending and sequence.generated + pending >= sequence.request.max_tokens:
                continue  # The step in flight may finish it.
            length = len(sequence.tokens) + pending
            if length > self._switch_length and not sequence.long_rope:
                if not pending:  # All its keys must be computed again.
                    self._requeue(running.pop(seen := seen - 1))
                continue
            end = length if pending else self._end_of_chunk(sequence, tokens, logit_rows)
            short = len(sequence.blocks) * BLOCK_TOKENS < length or self.windows
            if short and not self._grow(sequence, length, end):
                break
            if pending:
                chunk = _chunk(sequence, length - pending, length - pending + 1, 1, True)
            else:
                chunk = self._cut(sequence, end)
            chunks.append(chunk)
            served.append(sequence)
            tokens -= chunk.end - chunk.start
            logit_rows -= chunk.logit_rows
            if end < length:
                break
        if self._drafter and chunks and seen <= decoding:
            drafts = self._drafter.draft(served, min(tokens, logit_rows), self.costs)
            for place, draft in drafts.items():
                self._add_draft(chunks[place], served[place], draft)
        return chunks

    def _decoding(self) -> int:
        """Of those that go first: while anyone waits for a reply, no background sequence counts."""
        running, count = self.running, len(self.running)
        if count and running[-1].background and (self._live_waits() or not running[0].background):
            count = _live_count(running)
        return count - (count > 0 and not running[count - 1].decoding)

    def _step_tokens(self, decoding: int) -> int:
        if not decoding:
            return self.budget.tokens
        timely = self.costs.rows_within(_PAUSE_SECONDS)
        least = max(_LEAST_STEP_TOKENS, decoding + _LEAST_PROMPT_TOKENS)
        return min(self.budget.tokens, max(timely, least))

    def _spare_rows(self, rows: int) -> int:
        """At least one, so that a batch goes on under a steady load."""
        return max(
            self.costs.rows_within(self.costs.seconds(rows) * _BACKGROUND_SLOWDOWN) - rows, 1
        )

    def _live_waits(self) -> bool:
        return bool(self.waiting) and not self.waiting[0].background

    def _reach(self, place: int) -> bool:
        """Admits a sequence there if one is due. False if none stands there even then."""
        running = self.running
        if not self._short_of_blocks and (place == len(running) or self._live_waits()):
            while not self._admit(place) and place < len(running):
                self._preempt_newest()
        return place < len(running)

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
        usage = max(1 - pool.free / pool.capacity for pool in self._pools)
        return Statistics(len(self.running), len(self.waiting), usage, preemptions, waits)

    def start_over(self) -> None:
        """After a failed step nothing in the cache can be trusted."""
        while self.running:
            self._preempt_newest()
        for pool in self._pools:
            pool.forget_prefixes()

    def _admit(self, place: int) -> bool:
        if not self.waiting or len(self.running) >= self.budget.sequences:
            return False
        if (sequence := self.waiting[0]).pending:  # It was preempted while its step runs.
            return False
        if len(sequence.tokens) > self._switch_length:
            sequence.use_long_rope()
        reusable = sequence.first_logit_position // BLOCK_TOKENS if self._prefix_caching else 0
        known = self.pool.find(map(sequence.block_key, range(reusable)))
        hits = known[: self._resumable(sequence, len(known))]
        if not self._has_room(sequence, hits):
            return False
        for block in hits:
            self.pool.share(block)
        sequence.blocks = hits
        sequence.index, sequence.admission = self._free_indexes.pop(), next(self._admissions)
        sequence.published = len(hits)
        sequence.computed = len(hits) * BLOCK_TOKENS
        for keeper in self._keepers:
            keeper.admit(sequence, len(hits))
        if self.states and self._prefix_caching:
            self.states.plan_snapshots(sequence, len(known))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._queue_seconds.append(time.monotonic() - sequence.arrived)
        self.running.insert(place, self.waiting.popleft())
        return True

    def _resumable(self, sequence: Sequence, blocks: int) -> int:
        """How many of these cached blocks the other kinds of layer can go on from."""
        for keeper in self._keepers:
            if (fewer := keeper.resumable(sequence, blocks)) < blocks:
                return self._resumable(sequence, fewer)
        return blocks

    def _has_room(self, sequence: Sequence, hits: list[int]) -> bool:
        """For the whole prompt, or a long one could be preempted again and again."""
        return (
            blocks_for(len(sequence.tokens)) - sum(map(self.pool.is_held, hits)) <= self.pool.free
            and (not self.windows or self.windows.has_room(sequence, len(hits)))
            and (not self.states or self.states.pool.free > 0)
        )

    def _grow(self, sequence: Sequence, length: int, end: int) -> bool:
        """For a chunk that ends at `end`. False if the sequence itself had to be preempted."""
        while len(sequence.blocks) < blocks_for(length):
            if self.pool.free:
                sequence.blocks.append(self.pool.take())
            elif self._free_blocks() is sequence:
                return False
        while self.windows and not self.windows.grow(sequence, end):
            if self._free_blocks() is sequence:
                return False
        return True

    def _end_of_chunk(self, sequence: Sequence, tokens: int, logit_rows: int) -> int:
        end = self.states.before_chunk(sequence) if self.states else len(sequence.tokens)
        if not self._whole_prompts:
            end = min(end, sequence.computed + tokens, sequence.first_logit_position + logit_rows)
        for placed in sequence.images:
            if placed.image.bidirectional and placed.start < end < placed.end:
                end = placed.end  # Its tokens need each other, so the budget must stretch.
        return end

    def _cut(self, sequence: Sequence, end: int) -> Chunk:
        start, sequence.computed = sequence.computed, end
        # Before the step runs: attention writes all keys before it reads any, so a sequence
        # admitted into this same step can already share them.
        self._publish(sequence)
        return _chunk(sequence, start, end, max(end - sequence.first_logit_position, 0), False)

    def _add_draft(self, chunk: Chunk, sequence: Sequence, draft: list[int]) -> None:
        """Drafts take only free blocks: they preempt nobody."""
        length = len(sequence.tokens) + sequence.pending
        most = (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS
        if self.windows:
            most = min(most, (len(sequence.window_blocks) + self.windows.pool.free) * BLOCK_TOKENS)
        if not sequence.long_rope:
            most = min(most, self._switch_length)
        chunk.draft = draft[: most - length]
        chunk.end += len(chunk.draft)
        chunk.logit_rows += len(chunk.draft)
        self._grow(sequence, length + len(chunk.draft), length + len(chunk.draft))

    def _publish(self, sequence: Sequence) -> None:
        while self._prefix_caching and sequence.published < sequence.computed // BLOCK_TOKENS:
            index = sequence.published
            self.pool.publish(sequence.blocks[index], sequence.block_key(index))
            if self.windows:
                self.windows.pool.publish(sequence.window_blocks[index], sequence.block_key(index))
            sequence.published += 1

    def _free_blocks(self) -> Sequence:
        self._short_of_blocks = True
        return self._preempt_newest()

    def _preempt_newest(self) -> Sequence:
        self._requeue(sequence := self.running.pop())
        self.preemptions += 1
        return sequence

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.insert(_live_count(self.waiting) if sequence.background else 0, sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        for keeper in self._keepers:
            keeper.release(sequence)
        sequence.blocks = []
        sequence.computed = 0
        self._free_indexes.append(sequence.index)
        self._on_release(sequence.id)


def _live_count(sequences: deque[Sequence] | list[Sequence]) -> int:
    return bisect_left(sequences, True, key=lambda sequence: sequence.background)


def _chunk(sequence: Sequence, start: int, end: int, logit_rows: int, pending: bool) -> Chunk:
    return Chunk(
        sequence.id, sequence.tokens, start, end, sequence.blocks, logit_rows, sequence.images,
        sequence.index, pending, (), sequence.window_blocks, sequence.state,
        sequence.request.adapter, sequence.long_rope,
    )  # fmt: skip
