"""Finding fixed texts, whole or begun."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby
from os.path import commonprefix

NEVER = "(?!)"


def any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, as the tokenizer does."""
    texts = sorted(set(texts))
    if len(texts) < 2:
        return re.escape(texts[0]) if texts else NEVER
    # Shaped as a tree: a flat list of hundreds of reserved tokens is tried one by one.
    stem = commonprefix(texts)  # noqa: RUF071 (these are no paths)
    rests = groupby((text[len(stem) :] for text in texts), lambda rest: rest[:1])
    branches = [any_of(group) for _, group in rests]
    return f"{re.escape(stem)}(?:{'|'.join(reversed(branches))})"


def open_end(text: str, stop: str) -> str:
    """The longest end of `text` that is a proper beginning of `stop`."""
    start = max(len(text) - len(stop) + 1, 0)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return text[start:]
        start += 1
    return ""


def longest_open_end(text: str, sorted_stops: Sequence[str], longest: int) -> str:
    """The longest `open_end` for any of them, in a time that hardly grows with their number."""
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        place = bisect_right(sorted_stops, end := text[start:])
        if place < len(sorted_stops) and sorted_stops[place].startswith(end):
            return end
    return ""
