"""The fixed text around the parts of a call: written exactly, read leniently."""

import re
from functools import lru_cache

from tokenlane.processors.formats.grammar import Grammar, regex, sequence
from tokenlane.processors.formats.source import Reading, Source

# These stand for a call's id and number, and for the name of a value's type.
_SLOTS = {
    "{id}": "[A-Za-z0-9_-]{1,40}",
    "{index}": "[0-9]{1,4}",
    "{type}": "number|integer|boolean|null|array|object",
}
SLOT = re.compile(f"({'|'.join(map(re.escape, _SLOTS))})")
_SLOT_VALUE = re.compile(r"[\w-]+")
_GAP = re.compile(r"\s+|(?<=[>\]])(?=[<\[])")


@lru_cache(maxsize=4096)
def words(framing: str) -> tuple[str, ...]:
    """Between these, models vary the whitespace."""
    return tuple(word for run in _GAP.split(framing) for word in SLOT.split(run) if word)


def framing_grammar(framing: str) -> Grammar:
    return sequence(*(regex(_SLOTS[x]) if x in _SLOTS else x for x in SLOT.split(framing)))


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
