"""Compares renderings without cutting a marker or a word in two."""

import re
from itertools import accumulate, takewhile

_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]|[«‹⟦⟨⟪〈《【〔][^\s»›⟧⟩⟫〉》】〕]+[»›⟧⟩⟫〉》】〕]"
_ATOM = re.compile(rf"{_MARKER}|\{{(?:id|index|key|name|type)\}}|\w+|.", re.DOTALL)
_UNIT = re.compile(rf"\s*(?:(?:{_MARKER})(?:\w+(?:{_MARKER}))*|(?:(?!{_MARKER})\S)+)")
MARKER = re.compile(_MARKER)


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def units(text: str) -> list[str]:
    """Markers and other words, each with the whitespace before it. `<a>b<c>` is one."""
    return _UNIT.findall(text)


def is_marker(text: str) -> bool:
    """Whether ordinary text is unlikely to hold it."""
    text = text.strip()
    fenced = len(text) > 3 and not (text[0].isalnum() or text[-1].isalnum() or text[0] in '`{"')
    return bool(MARKER.search(text)) or (
        fenced and not text.startswith("[{") and any(map(str.isalpha, text))
    )


def shared_start(first: list[str], second: list[str]) -> list[str]:
    return [
        a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]


def shared_end(first: list[str], second: list[str]) -> list[str]:
    return shared_start(first[::-1], second[::-1])[::-1]


def split_between(between: str, opening: str, closing: str) -> tuple[str, str, str]:
    """What stands between two items, as the end of one, a separator and the start of the next.

    `opening` is what precedes the first item, and `closing` what follows the last.
    """
    parts = atoms(between)
    ends = len(shared_start(parts, atoms(closing)))
    starts = len(parts) - len(shared_end(parts, atoms(opening)))
    if ends > starts:  # The text between these places would do for either.
        places = range(starts, ends + 1)
        after_marker = (x for x in places if x and MARKER.fullmatch(parts[x - 1]))
        at_space = (x for x in places if parts[x : x + 1] and parts[x].isspace())
        ends = starts = next(after_marker, next(at_space, starts))
    offsets = [0, *accumulate(map(len, parts))]
    return (
        between[: offsets[ends]],
        between[offsets[ends] : offsets[starts]],
        between[offsets[starts] :],
    )
