"""What a runner keeps for each sequence, and what the scheduler may therefore do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KeysAndValues:
    """An attention layer's. They grow with the sequence."""

    bytes_per_token: int
    window: int | None = None  # if no query sees further back than this


@dataclass(frozen=True)
class FixedState:
    """A recurrent layer's. It is the same size however long the sequence is."""

    bytes_per_sequence: int


@dataclass(frozen=True)
class CacheSpec:
    """The defaults are those of keys and values in the scheduler's blocks."""

    layers: tuple[KeysAndValues | FixedState, ...]
    chunks_prompts: bool = True  # A prompt may come over several steps.
    shares_prefixes: bool = True  # A block that one sequence has filled serves another.
    rolls_back: bool = True  # It can forget its last tokens, such as a rejected draft.
    overlaps: bool = True  # A step can take its tokens from the device, before the host has them.
    # A sequence that grows longer than this must be computed again, with other RoPE frequencies.
    switch_length: int | None = None

    @property
    def bytes_per_token(self) -> int:
        return sum(x.bytes_per_token for x in self.layers if isinstance(x, KeysAndValues))

    @property
    def windowed(self) -> list[KeysAndValues]:
        return [x for x in self.layers if isinstance(x, KeysAndValues) and x.window]

    @property
    def window(self) -> int:
        """The longest, or 0."""
        return max((x.window or 0 for x in self.windowed), default=0)

    @property
    def bytes_per_sequence(self) -> int:
        return sum(x.bytes_per_sequence for x in self.layers if isinstance(x, FixedState))


@dataclass(frozen=True)
class Capacity:
    """How much of each a runner gets."""

    blocks: int
    window_blocks: int = 0  # for the layers with a window, if they have a pool of their own
    states: int = 1

    def blocks_of(self, window: int | None) -> int:
        return (window and self.window_blocks) or self.blocks
