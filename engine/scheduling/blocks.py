"""Who holds which block of the KV cache, and which prefix each full block holds."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def prefix_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by all the tokens up to its end. A collision would mix up two users' text."""
    return blake2b(previous + array("q", tokens).tobytes(), digest_size=20).digest()


class BlockPool:
    """Counts each block's holders. One that has none keeps its prefix until it is taken."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        # Free blocks, in the order they are taken. Those never used take no memory yet.
        self._empty: list[int] = []
        self._never_used = 0
        self._cached: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.capacity - len(self._holders)

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._never_used < self.capacity:
            block = self._never_used
            self._never_used += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest known run of these prefixes."""
        found = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            found.append(block)
        return found

    def has(self, key: bytes) -> bool:
        return key in self._by_key

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def release(self, blocks: Sequence[int], *, first_to_go: bool = False) -> None:
        # Backwards, so that the end of a prefix is evicted before the start that it depends on.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._keys:
                    self._cached[block] = None
                    self._cached.move_to_end(block, last=not first_to_go)
                else:
                    self._empty.append(block)

    def forget(self, key: bytes) -> None:
        """If it is cached, and nobody holds it."""
        if (block := self._by_key.get(key, -1)) in self._cached:
            del self._cached[block], self._by_key[key], self._keys[block]
            self._empty.append(block)

    def forget_prefixes(self) -> None:
        self._empty += self._cached
        self._cached.clear()
        self._by_key.clear()
        self._keys.clear()
