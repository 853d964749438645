"""Chooses the tokens of each step. Prefill and decode draw on one budget."""

import sys
import time
from collections.abc import Callable

from tokenlane.engine.fair_queue import FairQueue, Lane, rank
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool
from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.preemption import victim, victim_for
from tokenlane.engine.scheduling.residency import Residency
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.scheduling.states import StateSlots
from tokenlane.engine.scheduling.step_plan import Budget, StepPlan
from tokenlane.engine.scheduling.windows import WindowBlocks
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.pipeline.executor import Statistics


class Scheduler:
    """Every live sequence that decodes gets its token. The rest of a step goes to prompts.

    Those are taken from the tenant that has been served least, by priority and then by arrival.
    Background work gets what costs the live work next to nothing.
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
        self.pool, self.windows, self.states, self.budget = pool, windows, states, budget
        self.queue = FairQueue[Sequence](lambda x: not (x.decoding or x.pending))
        self.preemptions = self._reported_preemptions = 0
        self.costs = StepCosts()
        self._residency = Residency(
            pool, windows, states, budget.sequences, on_release, prefix_caching=prefix_caching
        )
        self._switch_length = switch_length or sys.maxsize
        self._drafter, self._whole_prompts = drafter, whole_prompts
        self._queue_seconds: list[float] = []

    def add(self, sequence: Sequence) -> None:
        self.queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self.queue.remove(sequence):
            self._residency.release(sequence)

    def schedule(self) -> list[Chunk]:
        """A chunk offers its blocks to others, so it is cut only once it cannot be preempted."""
        plan, lanes = StepPlan(self.budget, self.costs), self.queue.lanes
        for lane in lanes:
            self._secure_decoding(lane, plan)
        kinds = ([lane for lane in lanes if lane.background is kind] for kind in (False, True))
        for kind in filter(None, kinds):
            plan.take_on(kind)
            self._add_prompts(kind, plan)
        chunks, served = [], []
        for lane, sequences in plan.decoding.items():
            lane.charge(len(sequences))
            served += sequences
            if self.states:
                for sequence in sequences:
                    self.states.before_chunk(sequence)
            chunks += [
                _chunk(x, len(x.tokens), len(x.tokens) + 1, 1, True)
                if x.pending
                else self._cut(x, len(x.tokens))
                for x in sequences
            ]
        if self._drafter and chunks and not plan.prompts:
            for place, draft in self._drafter.draft(served, plan.draft_room(), self.costs).items():
                self._add_draft(chunks[place], served[place], draft)
        return [*chunks, *plan.prompts.values()]

    def confirm(self, sequence: Sequence) -> None:
        """After sampling. The cache holds all but its newest token, and then rejected drafts."""
        if sequence.blocks:  # Or it was preempted while its step ran.
            sequence.computed = len(sequence.tokens) - 1
            if sequence.computed >= (sequence.published + 1) * BLOCK_TOKENS:
                self._residency.publish(sequence)

    def take_back(self, sequence: Sequence) -> None:
        """Its chunk has run, but must run again. A recurrent state cannot forget it."""
        if self.states:
            self._preempt(sequence)

    def resume(self, sequence: Sequence) -> None:
        """After it has waited for a grammar. A device may have counted drafts that it dropped."""
        sequence.awaits_grammar, sequence.admission = False, next(self._residency.admissions)

    def take_statistics(self) -> Statistics:
        waits, self._queue_seconds = tuple(self._queue_seconds), []
        preemptions = self.preemptions - self._reported_preemptions
        self._reported_preemptions = self.preemptions
        usage = max(1 - pool.free / pool.capacity for pool in self._residency.pools)
        running = sum(len(lane.running) for lane in self.queue.lanes)
        waiting = sum(len(lane.waiting) for lane in self.queue.lanes)
        return Statistics(running, waiting, usage, preemptions, waits)

    def start_over(self) -> None:
        """After a failed step nothing in the cache can be trusted."""
        for sequence in [x for lane in self.queue.lanes for x in lane.running]:
            self._preempt(sequence)
        for pool in self._residency.pools:
            pool.forget_prefixes()

    def _secure_decoding(self, lane: Lane[Sequence], plan: StepPlan) -> None:
        """Finds the sequences that are due a token, and the blocks for it."""
        due = plan.decoding[lane] = []
        begun = plan.begun[lane] = []
        for sequence in lane.running.copy():
            pending = sequence.pending
            length = len(sequence.tokens) + pending
            if sequence.awaits_grammar or sequence in plan.preempted:
                continue
            if pending and sequence.generated + pending >= sequence.request.max_tokens:
                continue  # The step in flight may finish it.
            if not (pending or sequence.decoding):
                begun.append(sequence)
            elif length > self._switch_length and not sequence.long_rope:
                if not pending:  # All its keys must be computed again.
                    self._requeue(sequence)
            elif (len(sequence.blocks) * BLOCK_TOKENS >= length and not self.windows) or self._grow(
                sequence, length, length, plan
            ):
                due.append(sequence)

    def _add_prompts(self, lanes: list[Lane[Sequence]], plan: StepPlan) -> None:
        """Others pass a lane that finds no room, until they are so far ahead that it preempts."""
        blocked = plan.blocked
        if any(
            x.waiting and x.background < lanes[0].background and x not in blocked
            for x in self.queue.lanes
        ):
            blocked.update(lanes)  # What it admitted would be preempted in the next step.
        while ready := [x for x in lanes if plan.begun[x] or (x.waiting and x not in blocked)]:
            lane = min(ready, key=Lane.turn)
            if not plan.is_open_to(lane):
                return
            waiting = lane.waiting[:1] if lane not in blocked else []
            if (first := min(plan.begun[lane] + waiting, key=rank)) in waiting:
                blocked.update([] if self._admit(lane, plan) else [lane])
            elif not self._add_prompt(first, lane, plan):
                return

    def _admit(self, lane: Lane[Sequence], plan: StepPlan) -> bool:
        sequence, residency = lane.waiting[0], self._residency
        if sequence.pending or sequence in plan.preempted:
            return False
        if len(sequence.tokens) > self._switch_length:
            sequence.use_long_rope()
        while not residency.admit(sequence):
            short = residency.blocks_short(sequence)
            if not (other := victim_for(lane, self.queue.lanes, plan.prompts, short)):
                return False
            self._preempt(other, plan)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._queue_seconds.append(time.monotonic() - sequence.arrived)
        lane.running.append(lane.waiting.pop(0))
        if not sequence.awaits_grammar:
            plan.begun[lane].append(sequence)
        return True

    def _add_prompt(self, sequence: Sequence, lane: Lane[Sequence], plan: StepPlan) -> bool:
        """False if the step can take no more."""
        start, length, (tokens, logit_rows) = (
            sequence.computed,
            len(sequence.tokens),
            plan.room(lane),
        )
        if tokens <= 0 or logit_rows <= 0:
            return False
        end = self.states.before_chunk(sequence) if self.states else length
        if not self._whole_prompts:
            end = min(end, start + tokens, sequence.first_logit_position + logit_rows)
        for placed in sequence.images:
            if placed.image.bidirectional and placed.start < end < placed.end:
                end = placed.end  # Its tokens need each other, so the budget must stretch.
        if not self._grow(sequence, length, end, plan):
            return False
        plan.add_prompt(lane, sequence, self._cut(sequence, end))
        # What is computed again after a preemption was the scheduler's choice, not the tenant's.
        lane.charge(max(end - max(start, sequence.reached), 0))
        sequence.reached = max(sequence.reached, end)
        return end == length

    def _grow(self, sequence: Sequence, length: int, end: int, plan: StepPlan) -> bool:
        """False if the sequence itself had to be preempted."""
        while not self._residency.grow(sequence, length, end):
            self._preempt(other := victim(self.queue.lanes, plan.prompts) or sequence, plan)
            if other is sequence:
                return False
        return True

    def _cut(self, sequence: Sequence, end: int) -> Chunk:
        start, sequence.computed = sequence.computed, end
        # Before the step runs: attention writes all keys before it reads any, so a sequence
        # admitted into this same step can already share them.
        self._residency.publish(sequence)
        return _chunk(sequence, start, end, max(end - sequence.first_logit_position, 0), False)

    def _add_draft(self, chunk: Chunk, sequence: Sequence, draft: list[int]) -> None:
        """Drafts take only free blocks: they preempt nobody."""
        length, most = len(sequence.tokens) + sequence.pending, self._residency.longest(sequence)
        if not sequence.long_rope:
            most = min(most, self._switch_length)
        chunk.draft = draft[: most - length]
        chunk.end += len(chunk.draft)
        chunk.logit_rows += len(chunk.draft)
        self._residency.grow(sequence, length + len(chunk.draft), length + len(chunk.draft))

    def _preempt(self, sequence: Sequence, plan: StepPlan | None = None) -> None:
        if plan:
            plan.drop(self.queue.lane_of(sequence), sequence)
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        sequence.reached = max(sequence.reached, sequence.computed)
        self._residency.release(sequence)
        self.queue.put_back(sequence)


def _chunk(sequence: Sequence, start: int, end: int, logit_rows: int, pending: bool) -> Chunk:
    return Chunk(
        sequence.id, sequence.tokens, start, end, sequence.blocks, logit_rows, sequence.images,
        sequence.index, pending, (), sequence.window_blocks, sequence.state,
        sequence.request.adapter, sequence.long_rope,
    )  # fmt: skip
