"""The blocks of the layers with a sliding window, which a sequence gives back as it moves on."""

from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from tokenlane.engine.scheduling.sequence import Sequence


def most_window_blocks(window: int, step_tokens: int) -> int:
    """That one sequence holds at once."""
    return blocks_for(window + step_tokens) + 1


class WindowBlocks:
    """A sequence's list has an entry for each block. Those before its window are stale."""

    def __init__(self, pool: BlockPool, window: int, step_tokens: int) -> None:
        self.pool, self._window = pool, window
        self._most = most_window_blocks(window, step_tokens)

    def resumable(self, sequence: Sequence, blocks: int) -> int:
        """The longest prefix, of at most so many blocks, whose last window is still cached."""
        index = blocks - 1
        while index >= self._first_seen(blocks * BLOCK_TOKENS):
            if not self.pool.has(sequence.block_key(index)):
                blocks = index
            index -= 1
        return blocks

    def has_room(self, sequence: Sequence, reused: int) -> bool:
        first = self._first_seen(reused * BLOCK_TOKENS)
        held = sum(map(self.pool.is_held, self._cached(sequence, reused)))
        return min(blocks_for(len(sequence.tokens)) - first, self._most) - held <= self.pool.free

    def admit(self, sequence: Sequence, reused: int) -> None:
        hits = self._cached(sequence, reused)
        for block in hits:
            self.pool.share(block)
        sequence.window_start = reused - len(hits)
        sequence.window_blocks = [0] * sequence.window_start + hits

    def grow(self, sequence: Sequence, length: int) -> bool:
        """First it gives back what no later token sees. False if there are too few."""
        blocks, first = sequence.window_blocks, self._first_seen(sequence.computed)
        if first > sequence.window_start:
            self.pool.release(blocks[sequence.window_start : first])
            sequence.window_start = first
        while len(blocks) * BLOCK_TOKENS < length and self.pool.free:
            blocks.append(self.pool.take())
        return len(blocks) * BLOCK_TOKENS >= length

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_blocks[sequence.window_start :])
        sequence.window_blocks = []

    def _cached(self, sequence: Sequence, blocks: int) -> list[int]:
        indexes = range(self._first_seen(blocks * BLOCK_TOKENS), blocks)
        return self.pool.find(map(sequence.block_key, indexes))

    def _first_seen(self, position: int) -> int:
        """The first block that the token there attends to."""
        return max(position + 1 - self._window, 0) // BLOCK_TOKENS
