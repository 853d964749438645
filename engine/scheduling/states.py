"""The slots of recurrent state: one for each running sequence, and the rest for snapshots.

A state cannot be cut back, so a prefix can be reused only where a snapshot was taken. Those lie at
the ends of blocks, under the blocks' own keys.
"""

from collections.abc import Callable, Collection

from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool
from tokenlane.engine.scheduling.sequence import Sequence

_PROMPT_INTERVAL = 512  # in case that another prompt parts from this one within a long message
_REPLY_INTERVAL = 64
_LONGEST_OPENING, _USUAL_OPENING = 48, 8  # tokens of a generation prompt


class StateSlots:
    """Snapshots are evicted, least recently used first, whenever a slot is needed."""

    def __init__(
        self,
        pool: BlockPool,
        copy: Callable[[int, int], None],
        turn_ends: Collection[int] = (),
        step_tokens: int = 0,
    ) -> None:
        """`copy` takes a source and a target. `turn_ends` are the tokens that close a message."""
        self.pool, self._copy, self._turn_ends = pool, copy, frozenset(turn_ends)
        # A snapshot ends a step, so closer ones would keep a long prompt from filling any.
        self._interval = max(step_tokens // BLOCK_TOKENS * BLOCK_TOKENS, _PROMPT_INTERVAL)

    def resumable(self, sequence: Sequence, blocks: int) -> int:
        """The longest prefix, of at most so many blocks, that has a snapshot."""
        while blocks and not self.pool.has(sequence.block_key(blocks - 1)):
            blocks -= 1
        return blocks

    def admit(self, sequence: Sequence, reused: int) -> None:
        found = self.pool.find([sequence.block_key(reused - 1)]) if reused else []
        for snapshot in found:  # It becomes the most recently used.
            self.pool.share(snapshot)
            self.pool.release([snapshot])
        sequence.state = self.pool.take()
        if found and found[0] != sequence.state:
            self._copy(found[0], sequence.state)

    def plan_snapshots(self, sequence: Sequence, known_blocks: int) -> None:
        """`known_blocks`: how far an earlier prompt was the same."""
        prompt, ends = sequence.request.token_ids, self._turn_ends | sequence.request.stop_token_ids
        closed = [at + 1 for at, token in enumerate(prompt) if token in ends]
        # The next turn may drop the reasoning that the generation prompt opens.
        recent = closed and closed[-1] >= len(prompt) - _LONGEST_OPENING
        history = closed[-1] if recent else len(prompt) - _USUAL_OPENING
        likely = (
            *closed[:1],
            known_blocks * BLOCK_TOKENS,
            history,
        )  # first, the system prompt's end
        places = dict.fromkeys(range(self._interval, len(prompt), self._interval), False)
        places |= {min(at, len(prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS: True for at in likely}
        sequence.snapshots = sorted(x for x in places.items() if x[0] > sequence.computed)[::-1]
        sequence.snapshots_reply = True

    def before_chunk(self, sequence: Sequence) -> int:
        """Takes a snapshot if one is due. Returns the position that the chunk must not pass."""
        planned = sequence.snapshots
        # The copy follows the step in flight, which reads the newest token.
        at = len(sequence.tokens) if sequence.pending else sequence.computed
        if planned and planned[-1][0] == at:
            self._snapshot(sequence, at, likely=planned.pop()[1])
        elif sequence.snapshots_reply and sequence.decoding and not at % _REPLY_INTERVAL:
            self.pool.forget(sequence.reply_snapshot)
            sequence.reply_snapshot = self._snapshot(sequence, at, likely=True)
        return planned[-1][0] if planned else len(sequence.tokens)

    def release(self, sequence: Sequence) -> None:
        self.pool.release([sequence.state])

    def _snapshot(self, sequence: Sequence, at: int, *, likely: bool) -> bytes:
        """Returns its key, if it is new."""
        key = sequence.block_key(at // BLOCK_TOKENS - 1)
        if self.pool.has(key) or not self.pool.free:
            return b""
        self._copy(sequence.state, slot := self.pool.take())
        self.pool.publish(slot, key)
        self.pool.release([slot], first_to_go=not likely)
        return key
