"""The fixed text around the parts of a call: written exactly, read leniently."""

import re
from functools import cache

from tokenlane.processors.formats.grammar import Grammar, regex, sequence
from tokenlane.processors.formats.source import Reading, Source

# `{id}` and `{index}` stand for a call's id and number.
SLOT = re.compile(r"(\{id\}|\{index\})")
_SLOT_VALUE = re.compile(r"[\w-]+")
_GAP = re.compile(r"\s+|(?<=[>\]])(?=[<\[])")


@cache
def words(framing: str) -> tuple[str, ...]:
    """Between these, models vary the whitespace."""
    return tuple(word for run in _GAP.split(framing) for word in SLOT.split(run) if word)


def framing_grammar(framing: str) -> Grammar:
    slots = {"{id}": regex("[A-Za-z0-9]{9}"), "{index}": regex("[0-9]{1,4}")}
    return sequence(*(slots.get(piece, piece) for piece in SLOT.split(framing)))


def read_framing(source: Source, framing: str, *, or_end: bool = False) -> Reading[bool]:
    """May fail part-way. Whitespace after the last word is left, since it may be a value's."""
    for word in words(framing):
        yield from source.spaces()
        if SLOT.fullmatch(word):
            yield from source.read(_SLOT_VALUE)
        elif not (yield from source.accept(word, or_end=or_end)):
            return False
    return True


def accept(source: Source, framing: str, *, or_end: bool = False) -> Reading[bool]:
    return source.attempt(read_framing(source, framing, or_end=or_end))


def comes_next(source: Source, *framings: str, or_end: bool = False) -> Reading[bool]:
    """Takes nothing."""
    for framing in filter(words, framings):
        if (yield from source.attempt(read_framing(source, framing, or_end=or_end), keep=False)):
            return True
    return False
