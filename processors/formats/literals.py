"""Reads a value written as JSON, as Python or in Gemma's notation, and emits it as JSON.

Valid JSON passes unchanged. Slips with only one reading are mended, such as a trailing comma or a
raw newline in a string. Whatever it reads, what it emits is valid JSON, or the start of it.
"""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from tokenlane.processors.formats.source import Emit, Reading, Source, all_but, finish

Dialect = Literal["json", "python", "gemma"]

GEMMA_QUOTE = '<|"|>'
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
WORDS = {
    **{"true": "true", "false": "false", "null": "null"},
    **{"True": "true", "False": "false", "None": "null"},
}

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = all_but(":={}<\n")
_MORE_KEY = re.compile(r"[\w ./@#$-]+")
_ODD_SPACE = re.compile(r"[^ \t\r\n]")
_STRING_PREFIX = re.compile(r"[bfu]|[bf]?r|r[bf]", re.IGNORECASE)
_IN_STRING = {quote: all_but(quote + "\\") for quote in "\"'"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_PYTHON_ESCAPES = {"a": "\a", "v": "\v", "0": "\0", "\n": ""}


def escape(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


class Delimited(NamedTuple):
    """What reading Gemma's notation needs."""

    quote: str = GEMMA_QUOTE
    keys: Sequence[str] = ()  # that the schema declares, longest first: they may hold anything


_USUAL = Delimited()


def read_literal(
    source: Source,
    emit: Emit,
    dialect: Dialect = "json",
    delimited: Delimited = _USUAL,
    *,
    deepest: int = sys.maxsize,
) -> Reading[bool]:
    """False if it breaks off. What was emitted is then closed, unless the token limit cut it."""
    brackets: list[tuple[str, str]] = []  # the closers that are due: as written, and in JSON
    out, quote = Prefixed(emit), delimited.quote
    while len(brackets) <= deepest:
        out.prefix += yield from _spaces(source)
        if brackets and (yield from source.accept(brackets[-1][0])):
            out.prefix = out.prefix.replace(",", "")
            out(brackets.pop()[1])
        else:
            if brackets and brackets[-1][1] == "}":
                if (key := (yield from _read_key(source, dialect, delimited))) is None:
                    break
                out.prefix += key
            if (opener := (yield from source.peek())) in _CLOSERS:
                source.take(1)
                is_object = opener == "{" and not (
                    dialect == "python" and (yield from source.attempt(_is_set(source), keep=False))
                )
                brackets.append((_CLOSERS[opener], "}" if is_object else "]"))
                out("{" if is_object else "[")
                continue
            if not (yield from _read_scalar(source, out, dialect, quote)):
                break
        if not brackets:
            return True
        out.prefix = yield from _spaces(source)
        if (yield from source.accept(",")):
            out.prefix += ","
        elif (yield from source.peek()) != brackets[-1][0]:
            break
    if not source.exhausted:
        emit("".join(closer for _, closer in reversed(brackets)))
    return False


def mended(text: str) -> tuple[str, bool]:
    """The literal with which a whole text begins, in JSON, and whether that was all of it."""
    source, pieces = Source.of(text.strip()), list[str]()
    whole = finish(read_literal(source, pieces.append))
    return "".join(pieces), whole and not source.take(1)


class Prefixed:
    """Emits a comma or a key only together with a value, so that no output ends in one."""

    def __init__(self, emit: Emit, prefix: str = "") -> None:
        self._emit, self.prefix, self.used = emit, prefix, False

    def __call__(self, text: str) -> None:
        if text:
            self._emit(self.prefix + text)
            self.prefix, self.used = "", True


def _spaces(source: Source) -> Reading[str]:
    return (spaces := (yield from source.spaces())) and _ODD_SPACE.sub(" ", spaces)


def _is_set(source: Source) -> Reading[bool]:
    yield from source.spaces()
    if (yield from _read_scalar(source, lambda _: None, "python", "")):
        yield from source.spaces()
    elif (yield from source.peek()) != "(":
        return False
    return (yield from source.peek()) in (",", "}", "(")


def _read_key(source: Source, dialect: Dialect, delimited: Delimited) -> Reading[str | None]:
    """In JSON, with its colon and the whitespace around that."""
    first = yield from source.peek()
    if declared := (
        yield from source.accept_any(f"{x}:" for x in delimited.keys if x[:1] == first)
    ):
        return f'"{escape(declared[:-1])}":' + (yield from _spaces(source))
    pieces: list[str] = []
    quoted = yield from _read_quoted(source, pieces.append, dialect, delimited.quote)
    if quoted is None and (key := (yield from source.read(_BARE_KEY))):
        while dialect == "gemma" and (more := (yield from _read_more_key(source))):
            key += more
        pieces.append(f'"{escape(key.rstrip())}"')
    elif not quoted:
        return None
    pieces.append((yield from _spaces(source)))
    if (yield from source.peek()) not in (":", "="):
        return None
    source.take(1)
    return "".join([*pieces, ":", (yield from _spaces(source))])


def _read_more_key(source: Source) -> Reading[str]:
    """Gemma's keys are bare, so in `dc:title:1` only the last colon ends one."""
    start = source.hold()
    if (yield from source.peek()) in (":", "="):
        more = source.take(1) + (yield from source.read(_MORE_KEY))
        if (yield from source.peek()) in (":", "="):
            source.release()
            return more
    source.rewind(start)
    return ""


def _read_quoted(source: Source, emit: Emit, dialect: Dialect, quote: str) -> Reading[bool | None]:
    """None if no string begins here."""
    if dialect == "gemma" and (yield from source.accept(quote)):
        closed = yield from _read_verbatim(source, emit, quote)
    elif (character := (yield from source.peek())) in _IN_STRING:
        python = dialect == "python" or character == "'"
        closed = yield from _read_string(source, emit, python=python)
    else:
        return None
    return _end_string(source, emit, closed)


def _end_string(source: Source, emit: Emit, closed: bool) -> bool:
    if closed or not source.cut:
        emit('"')
    return closed


def _read_verbatim(source: Source, emit: Emit, quote: str) -> Reading[bool]:
    emit('"')
    while (yield from source.stream(all_but(quote[0]), lambda text: emit(escape(text)))):
        if (yield from source.accept(quote)):
            return True
        emit(escape(source.take(1)))
    return False


def _read_scalar(source: Source, emit: Emit, dialect: Dialect, quote: str) -> Reading[bool]:
    if (closed := (yield from _read_quoted(source, emit, dialect, quote))) is not None:
        return closed
    if not (word := (yield from source.read(_WORD))):
        return False
    if _STRING_PREFIX.fullmatch(word) and (yield from source.peek()) in _IN_STRING:
        closed = yield from _read_string(source, emit, python=True, raw="r" in word.lower())
        return _end_string(source, emit, closed)
    emit("[]" if word == "set" and (yield from source.accept("()")) else _word_as_json(word))
    return True


def _word_as_json(word: str) -> str:
    if NUMBER.fullmatch(word):
        return word
    for number in (int, float):  # Python also writes 1_000 and .5
        with suppress(ValueError):
            return json.dumps(number(word), allow_nan=False)
    return WORDS.get(word, f'"{word}"')


def _read_string(source: Source, emit: Emit, *, python: bool, raw: bool = False) -> Reading[bool]:
    quote = source.take(1)
    if python and (yield from source.accept(quote * 2)):
        quote *= 3
    emit('"')
    while found := (yield from source.stream(_IN_STRING[quote[0]], lambda t: emit(escape(t)))):
        if found == "\\" and raw:
            emit(escape(source.take(1) + source.take(len((yield from source.peek())))))
        elif found == "\\":
            source.take(1)
            emit((yield from _read_escape(source, python=python)))
        elif (yield from source.attempt(_read_closing_quote(source, quote))):
            return True
        else:
            emit(escape(source.take(1)))
    return False


def _read_closing_quote(source: Source, quote: str) -> Reading[bool]:
    if not (yield from source.accept(quote)):
        return False
    if len(quote) > 1:
        return True
    # Models leave quotes unescaped, and some templates teach them to for apostrophes.
    start = source.hold()
    space = yield from source.spaces()
    following = yield from source.peek()
    source.rewind(start)
    return following in ",:)]}" if quote == "'" else "\n" in space or not following.isalnum()


def _read_escape(source: Source, *, python: bool) -> Reading[str]:
    letter = yield from source.peek()
    if letter and (letter in '"\\bfnrt' or (letter == "/" and not python)):
        return "\\" + source.take(1)
    if letter == "'":
        return source.take(1)
    if python and letter in _PYTHON_ESCAPES:
        return escape(_PYTHON_ESCAPES[source.take(1)])
    if letter == "u" or (python and letter in _HEX_DIGITS):
        source.take(1)
        digits = ""
        while len(digits) < _HEX_DIGITS[letter] and re.fullmatch(
            "[0-9a-fA-F]", (yield from source.peek())
        ):
            digits += source.take(1)
        if len(digits) < _HEX_DIGITS[letter] or int(digits, 16) > 0x10FFFF:
            return f"\\\\{letter}{digits}"
        return f"\\u{digits}" if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
    return "\\\\"
