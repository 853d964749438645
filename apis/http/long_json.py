"""Writing JSON that may be too long to build, or to encode in one call."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import msgspec

T = TypeVar("T")

_MARK = b"\0"  # JSON cannot hold it.
_BLOCK_BYTES = 256 << 10  # compressed in a few milliseconds


class LongArray:
    """Stands for an array in a value. Its items are made as they are written, a slice at a time."""

    def __init__(self, slices: Callable[[], Iterable[Sequence[Any]]]) -> None:
        self.slices = slices


class CompressedArray(LongArray):
    """One that is kept. Each block is some items' JSON, with commas between, under zlib."""

    def __init__(self, blocks: list[bytes]) -> None:
        super().__init__(lambda: ((msgspec.Raw(zlib.decompress(block)),) for block in blocks))
        self.blocks = blocks


class ArrayBuilder:
    """Encodes items as they come, so that they take little memory, and little time later."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._rest = bytearray()  # Each item has a comma before it.

    def extend(self, items: list[Any]) -> msgspec.Raw | list[Any]:
        """Gives them back as it has encoded them."""
        if not items:
            return items
        if len(self._rest) >= _BLOCK_BYTES:
            self._blocks.append(zlib.compress(self._rest[1:], 1))
            self._rest.clear()
        self._rest += b"," + (encoded := msgspec.json.encode(items))[1:-1]
        return msgspec.Raw(encoded)

    def built(self) -> msgspec.Raw | CompressedArray | list[Any]:
        if self._blocks:
            return CompressedArray([*self._blocks, zlib.compress(self._rest[1:], 1)])
        return msgspec.Raw(b"[" + self._rest[1:] + b"]") if self._rest else []


def mapped(items: Sequence[T], convert: Callable[[T], Any]) -> LongArray:
    """For items that are each large."""
    return LongArray(lambda: ((convert(item),) for item in items))


def json_pieces(value: Any, order: Literal["sorted"] | None = None) -> Iterator[bytes]:
    """They join to its JSON, and none takes long to make."""
    arrays: list[LongArray] = []

    def mark(array: object) -> msgspec.Raw:
        if not isinstance(array, LongArray):
            raise TypeError(f"JSON cannot hold a `{type(array).__name__}`")
        arrays.append(array)
        return msgspec.Raw(_MARK)

    encoded = msgspec.json.encode(value, enc_hook=mark, order=order)
    head, *tails = encoded.split(_MARK) if arrays else (encoded,)
    yield head
    for array, tail in zip(arrays, tails, strict=True):
        separator = b"["
        for items in filter(None, array.slices()):
            yield from _without_brackets(json_pieces(items), separator)
            separator = b","
        yield (b"[]" if separator == b"[" else b"]") + tail


def _without_brackets(pieces: Iterator[bytes], opening: bytes) -> Iterator[bytes]:
    held = opening + next(pieces)[1:]
    for piece in pieces:
        yield held
        held = piece
    yield held[:-1]
