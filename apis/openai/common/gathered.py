"""A choice's events, kept small until its reply is written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from tokenlane.apis.http.long_json import LongArray
from tokenlane.pipeline.events import Event, Reasoning, Text, Token, ToolCallArguments

Placed = tuple[Token, int]  # with the offset of its text

TOKENS_AT_ONCE = 64  # With 20 alternatives each, a few milliseconds of work
_LOOSE_EVENTS = 256
_unpack = msgspec.msgpack.Decoder(list[Placed]).decode


class ScoredTokens:
    """Packed, they take a tenth of the memory, and no time to collect or to free."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._loose: list[Placed] = []

    def __bool__(self) -> bool:
        return bool(self._loose or self._packed)

    def add(self, token: Token, offset: int = 0) -> None:
        self._loose.append((token, offset))
        if len(self._loose) == TOKENS_AT_ONCE:
            self._packed.append(msgspec.msgpack.encode(self._loose, enc_hook=float))
            self._loose = []

    def slices(self) -> Iterator[Sequence[Placed]]:
        yield from map(_unpack, self._packed)
        yield self._loose


def spelled(spell: Callable[[Iterable[Token]], list[Any]], tokens: ScoredTokens) -> LongArray:
    return LongArray(lambda: (spell(token for token, _ in each) for each in tokens.slices()))


class Gathered:
    """Runs of text are joined. If `scored`, the answer's tokens are kept, apart from the events."""

    def __init__(self, *, scored: bool) -> None:
        self.tokens = ScoredTokens()
        self._scored = scored
        self._joined: list[Event] = []
        self._loose: list[Event] = []
        self._length = 0

    @property
    def events(self) -> list[Event]:
        return self._joined + self._loose

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if self._scored and isinstance(event, Text):
                for token in event.tokens:
                    self.tokens.add(token, self._length)
                self._length += len(event.text)
                event = Text(event.text)
            self._loose.append(event)
        if len(self._loose) >= (TOKENS_AT_ONCE if self._scored else _LOOSE_EVENTS):
            self._joined += _joined(self._loose)
            self._loose = []


def _joined(events: Iterable[Any]) -> Iterator[Event]:
    for (kind, index), run in groupby(events, lambda x: (type(x), getattr(x, "index", 0))):
        if kind is Text or kind is Reasoning:
            yield kind("".join([event.text for event in run]))
        elif kind is ToolCallArguments:
            yield ToolCallArguments(index, "".join([event.text for event in run]))
        else:
            yield from run
