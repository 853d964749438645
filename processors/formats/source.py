"""Text that arrives in pieces, read as if it were all there.

Readers are generators that yield when they must wait for more. They never see where the text was
cut, so the cuts cannot change what they find.
"""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

from tokenlane.pipeline.events import Token

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s+")


@lru_cache(maxsize=256)
def all_but(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]+" if characters else "(?s).+")


def finish(reading: Reading[T]) -> T:
    """The result of a reader whose source has ended."""
    try:
        next(reading)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("an ended source never waits")


class Source:
    """Its readers are generators, which wait for more text and never see where it was cut."""

    def __init__(self) -> None:
        self.ended = False
        self.cut = False  # ended by the token limit
        self.ran_out = False  # whether a reader has asked for more than there was
        self._text = ""
        self._at = 0
        self._base = 0  # the offset of `_text` in the whole
        self._holds = 0
        self._held: list[str] = []  # what came before `_text`, while a reader may go back
        self._tokens: deque[tuple[int, int, tuple[Token, ...]]] = deque()

    @classmethod
    def of(cls, text: str) -> "Source":
        source = cls()
        source.push(text)
        source.end(cut=False)
        return source

    @property
    def exhausted(self) -> bool:
        """Whether a reader has come up against the token limit."""
        return self.cut and self.ran_out

    @property
    def offset(self) -> int:
        return self._base + self._at

    def push(self, text: str, tokens: tuple[Token, ...] = ()) -> None:
        if self._holds:
            self._held.append(self._text[: self._at])
        elif self._held:
            self._held.clear()
        self._base += self._at
        self._text, self._at = self._text[self._at :] + text, 0
        if tokens:
            end = self._base + len(self._text)
            self._tokens.append((end - len(text), end, tokens))

    def end(self, *, cut: bool) -> None:
        self.ended, self.cut = True, cut

    def take_tokens(self, *, touched: bool = True) -> tuple[Token, ...]:
        """The tokens whose text has been read: in part, or with `touched` off, in full."""
        offset = self._base + self._at
        if len(self._tokens) == 1 and self._tokens[0][1] <= offset:  # as nearly always
            return self._tokens.popleft()[2]
        taken: list[Token] = []
        while self._tokens and (
            self._tokens[0][1] <= offset or (touched and self._tokens[0][0] < offset)
        ):
            taken += self._tokens.popleft()[2]
        return tuple(taken)

    def hold(self) -> int:
        """A place to come back to. Give it up with `release` or `rewind`."""
        self._holds += 1
        return self.offset

    def release(self) -> None:
        self._holds -= 1

    def rewind(self, offset: int) -> None:
        pieces = [self._text]
        while self._base > offset:
            pieces.append(self._held.pop())
            self._base -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), offset - self._base
        self.release()

    def take(self, length: int) -> str:
        """Characters that are known to be there."""
        taken = self._text[self._at : self._at + length]
        self._at += len(taken)
        return taken

    def skip_rest(self) -> None:
        self._at = len(self._text)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        self.ran_out |= self._at == len(self._text)
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str, *, or_end: bool = False) -> Reading[bool]:
        """Take `literal` if it comes next. `or_end`: also if the text ends part-way through it."""
        while not self._text.startswith(literal, self._at):
            if not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            if self.ended:
                self.ran_out = True
                if not or_end:
                    return False
                break
            yield
        self.take(len(literal))
        return True

    def accept_any(self, literals: Iterable[str]) -> Reading[str]:
        """Takes the first that comes next, and gives it. Empty if none does."""
        for literal in literals:
            if (yield from self.accept(literal)):
                return literal
        return ""

    def stream(self, characters: re.Pattern[str], emit: Emit) -> Reading[str]:
        """Emit a run of `characters` as it comes. Returns the character after it, as `peek`."""
        while True:
            if run := characters.match(self._text, self._at):
                self._at = run.end()
                emit(run[0])
            if self._at < len(self._text):
                return self._text[self._at]
            if self.ended:
                self.ran_out = True
                return ""
            yield

    def read(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(characters, pieces.append)
        return "".join(pieces)

    def spaces(self) -> Reading[str]:
        return self.read(_SPACE)

    def attempt(self, reading: Reading[bool], *, keep: bool = True) -> Reading[bool]:
        """Run a reader, and go back if it fails. With `keep` off, go back in any case."""
        start = self.hold()
        found = yield from reading
        if found and keep:
            self.release()
        else:
            self.rewind(start)
        return found


class TrailingSpace:
    """Holds back whitespace until it is known not to be the layout before a marker."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        if not (body := text.rstrip()):
            self._held.append(text)
            return ""
        ready = self.take() + body if self._held else body
        if len(body) < len(text):
            self._held.append(text[len(body) :])
        return ready

    def take(self) -> str:
        held, self._held = "".join(self._held), []
        return held
