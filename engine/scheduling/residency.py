"""What a running sequence holds: a place in the batch, blocks of the KV cache, and a state."""

from collections.abc import Callable
from itertools import count

from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.scheduling.states import StateSlots
from tokenlane.engine.scheduling.windows import WindowBlocks


class Residency:
    """Gives and takes back. It never chooses who goes without."""

    def __init__(
        self,
        pool: BlockPool,
        windows: WindowBlocks | None,
        states: StateSlots | None,
        places: int,
        on_release: Callable[[int], None],
        *,
        prefix_caching: bool,
    ) -> None:
        self._pool, self._windows, self._states = pool, windows, states
        self._keepers: list[WindowBlocks | StateSlots] = [x for x in (windows, states) if x]
        self.pools = [pool, *(keeper.pool for keeper in self._keepers)]
        self._prefix_caching, self._on_release = prefix_caching, on_release
        self._free_indexes = list(reversed(range(places)))
        self.admissions = count(1)

    @property
    def _has_place(self) -> bool:
        return bool(self._free_indexes) and (not self._states or self._states.pool.free > 0)

    def admit(self, sequence: Sequence) -> bool:
        """It begins after its cached prefix. False if there is no room."""
        if not self._has_place:
            return False
        known, hits = self._cached_prefix(sequence)
        if self._blocks_short(sequence, hits):
            return False
        for block in hits:
            self._pool.share(block)
        sequence.blocks = hits
        sequence.index, sequence.admission = self._free_indexes.pop(), next(self.admissions)
        sequence.published = len(hits)
        sequence.computed = len(hits) * BLOCK_TOKENS
        for keeper in self._keepers:
            keeper.admit(sequence, len(hits))
        if self._states and self._prefix_caching:
            self._states.plan_snapshots(sequence, known)
        return True

    def blocks_short(self, sequence: Sequence) -> int:
        """How many more must be free to admit it."""
        return self._blocks_short(sequence, self._cached_prefix(sequence)[1])

    def grow(self, sequence: Sequence, length: int, end: int) -> bool:
        """For `length` tokens, and a chunk that ends at `end`. False if too few blocks are free."""
        while len(sequence.blocks) < blocks_for(length):
            if not self._pool.free:
                return False
            sequence.blocks.append(self._pool.take())
        return not self._windows or self._windows.grow(sequence, end)

    def longest(self, sequence: Sequence) -> int:
        """The length that it could grow to now."""
        blocks = len(sequence.blocks) + self._pool.free
        if self._windows:
            blocks = min(blocks, len(sequence.window_blocks) + self._windows.pool.free)
        return blocks * BLOCK_TOKENS

    def publish(self, sequence: Sequence) -> None:
        while self._prefix_caching and sequence.published < sequence.computed // BLOCK_TOKENS:
            index = sequence.published
            self._pool.publish(sequence.blocks[index], sequence.block_key(index))
            if self._windows:
                self._windows.pool.publish(sequence.window_blocks[index], sequence.block_key(index))
            sequence.published += 1

    def release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks)
        for keeper in self._keepers:
            keeper.release(sequence)
        sequence.blocks = []
        sequence.computed = 0
        self._free_indexes.append(sequence.index)
        self._on_release(sequence.id)

    def _cached_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        """How many of its blocks are known, and those that it can go on from."""
        reusable = sequence.first_logit_position // BLOCK_TOKENS if self._prefix_caching else 0
        known = self._pool.find(map(sequence.block_key, range(reusable)))
        return len(known), known[: self._resumable(sequence, len(known))]

    def _resumable(self, sequence: Sequence, blocks: int) -> int:
        """How many of these cached blocks the other kinds of layer can go on from."""
        for keeper in self._keepers:
            if (fewer := keeper.resumable(sequence, blocks)) < blocks:
                return self._resumable(sequence, fewer)
        return blocks

    def _blocks_short(self, sequence: Sequence, hits: list[int]) -> int:
        """For the whole prompt, or a long one could be preempted again and again."""
        wanted = blocks_for(len(sequence.tokens)) - sum(map(self._pool.is_held, hits))
        if wanted > self._pool.free:
            return wanted - self._pool.free
        return int(bool(self._windows and not self._windows.has_room(sequence, len(hits))))
