"""Writing JSON that may be too long to build, or to encode in one call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_MARK = b"\0"  # JSON cannot hold it.


class LongArray:
    """Stands for an array in a value. Its items are made as they are written, a slice at a time."""

    def __init__(self, slices: Callable[[], Iterable[Sequence[Any]]]) -> None:
        self.slices = slices


def mapped(items: Sequence[T], convert: Callable[[T], Any]) -> LongArray:
    """For items that are each large."""
    return LongArray(lambda: ((convert(item),) for item in items))


def json_pieces(value: Any) -> Iterator[bytes]:
    """They join to its JSON, and none takes long to make."""
    arrays: list[LongArray] = []

    def mark(array: object) -> msgspec.Raw:
        if not isinstance(array, LongArray):
            raise TypeError(f"JSON cannot hold a `{type(array).__name__}`")
        arrays.append(array)
        return msgspec.Raw(_MARK)

    encoded = msgspec.json.encode(value, enc_hook=mark)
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
