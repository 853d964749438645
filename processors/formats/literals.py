"""Reads a value written as JSON, as Python or in Gemma's notation, and emits it as JSON.

Valid JSON passes unchanged. Slips with only one reading are mended, such as a trailing comma or a
raw newline in a string.
"""

import json
import re
from contextlib import suppress
from typing import Literal

from tokenlane.processors.formats.source import Emit, Reading, Source, all_but

Dialect = Literal["json", "python", "gemma"]

GEMMA_QUOTE = '<|"|>'
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
WORDS = {
    **{"true": "true", "false": "false", "null": "null"},
    **{"True": "true", "False": "false", "None": "null"},
}

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = all_but(":{}<\n")
_IN_STRING = {quote: all_but(quote + "\\") for quote in "\"'"}
_UNTIL_TAG = all_but("<")
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_PYTHON_ESCAPES = {"a": "\a", "v": "\v", "0": "\0", "\n": ""}


def escape(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


def read_literal(source: Source, emit: Emit, dialect: Dialect = "json") -> Reading[bool]:
    """False if it breaks off. The source then stands at the first text that is not part of it."""
    closers: list[str] = []
    previous = gap = ""  # the last punctuation, if no value came since; what is still to emit
    while True:
        gap += yield from source.spaces()
        character = yield from source.peek()
        expects_value = bool(previous) or not closers
        if closers and character == closers[-1]:
            source.take(1)
            emit(gap.replace(",", "") + closers.pop().replace(")", "]"))
            previous = ""
        elif not expects_value:
            if character not in (",", ":"):
                return False
            previous = source.take(1)
            gap += previous
            continue
        elif character in _CLOSERS:
            previous = source.take(1)
            closers.append(_CLOSERS[character])
            emit(gap + character.replace("(", "["))
        else:
            is_key = previous != ":" and closers[-1:] == ["}"]
            if gap:
                emit(gap)
            if not (yield from _read_scalar(source, emit, dialect, is_key=is_key)):
                return False
            previous = ""
        gap = ""
        if not closers:
            return True


def _read_scalar(source: Source, emit: Emit, dialect: Dialect, *, is_key: bool) -> Reading[bool]:
    character = yield from source.peek()
    if character in _IN_STRING:
        return (
            yield from _read_string(source, emit, python=dialect == "python" or character == "'")
        )
    if dialect == "gemma" and (yield from source.accept(GEMMA_QUOTE)):
        emit('"')
        while (yield from source.stream(_UNTIL_TAG, lambda text: emit(escape(text)))):
            if (yield from source.accept(GEMMA_QUOTE)):
                emit('"')
                return True
            emit(source.take(1))
        return False
    word = (yield from source.read(_BARE_KEY if is_key else _WORD)).rstrip()
    if word:
        emit(f'"{escape(word)}"' if is_key else _word_as_json(word))
    return bool(word)


def _word_as_json(word: str) -> str:
    if NUMBER.fullmatch(word):
        return word
    for number in (int, float):  # Python also writes 1_000 and .5
        with suppress(ValueError):
            return json.dumps(number(word), allow_nan=False)
    return WORDS.get(word, f'"{word}"')


def _read_string(source: Source, emit: Emit, *, python: bool) -> Reading[bool]:
    quote = source.take(1)
    if python and (yield from source.accept(quote * 2)):
        quote *= 3
    emit('"')
    while found := (yield from source.stream(_IN_STRING[quote[0]], lambda t: emit(escape(t)))):
        if found == "\\":
            source.take(1)
            emit((yield from _read_escape(source, python=python)))
        elif (yield from source.attempt(_read_closing_quote(source, quote))):
            emit('"')
            return True
        else:
            emit(escape(source.take(1)))
    return False


def _read_closing_quote(source: Source, quote: str) -> Reading[bool]:
    if not (yield from source.accept(quote)):
        return False
    if quote != "'":
        return True
    # Some templates teach the model to leave apostrophes unescaped.
    start = source.hold()
    yield from source.spaces()
    following = yield from source.peek()
    source.rewind(start)
    return following in ",:)]}"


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
