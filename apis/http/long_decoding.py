"""Decoding JSON with very many values. One call would hold the GIL for over a second."""

from bisect import bisect_right
from typing import Any

import msgspec
import numpy as np

from tokenlane.pipeline.heavy_work import heavy_work

_MARKS_AT_ONCE = 20_000  # brackets and commas
_SURELY_SHORT = 256 << 10
_SCANNED_AT_ONCE = 1 << 20
_QUOTE, _COMMA, _ARRAY = b'",['
_IS_MARK = np.isin(np.arange(256), list(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def decode_in_parts(data: bytes) -> Any:
    """As `msgspec.json.decode`. In a thread, it lets the event loop run in between."""
    if len(data) <= _SURELY_SHORT or sum(map(data.count, b",[{")) <= _MARKS_AT_ONCE:
        return msgspec.json.decode(data)
    with heavy_work():
        msgspec.json.decode(data, type=msgspec.Raw)  # It checks the syntax, and builds nothing.
        if len((document := _Document(data)).places) <= _MARKS_AT_ONCE:  # They were in strings.
            return msgspec.json.decode(data)
        return document.container(0, len(document.places) - 1)


class _Document:
    """Valid JSON, and its marks: the brackets and commas that are outside strings."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        unescaped = np.frombuffer(data.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
        found, quoted = [], False
        for start in range(0, len(data), _SCANNED_AT_ONCE):
            part = unescaped[start : start + _SCANNED_AT_ONCE]
            places = np.flatnonzero(_IS_MARK[part])
            quotes = part[places] == _QUOTE
            inside = np.logical_xor.accumulate(quotes) ^ quoted
            quoted = bool(inside[-1]) if inside.size else quoted
            found.append(places[~(inside | quotes)] + start)
        self.places = np.concatenate(found)
        marks = unescaped[self.places]
        depths = _DEPTH_CHANGE[marks].cumsum(dtype=np.int32)
        self._depths, self._commas = depths, np.where(marks == _COMMA, depths, 0)

    def container(self, first: int, last: int) -> Any:
        """The array or object between two marks, from runs of its members."""
        opening, closing = (
            (b"[", b"]") if self._data[self.places[first]] == _ARRAY else (b"{", b"}")
        )
        own = np.flatnonzero(self._commas[first:last] == self._depths[first]) + first
        bounds, at = np.concatenate(([first], own, [last])), 0
        whole: Any = [] if opening == b"[" else {}
        while at < len(bounds) - 1:
            start = int(bounds[at])
            # numpy's search drops the GIL for an instant, which starts a waiter's patience anew.
            reach = bisect_right(bounds, start + _MARKS_AT_ONCE) - 1
            if reach > at:
                run = msgspec.json.decode(opening + self._between(start, bounds[reach]) + closing)
                at = reach
            else:  # One member is too long by itself. A zero stands in for it, after any key.
                at += 1
                run = msgspec.json.decode(
                    opening + self._between(start, start + 1) + b"0" + closing
                )
                place = 0 if opening == b"[" else next(iter(run))
                run[place] = self.container(start + 1, int(bounds[at]) - 1)
            (whole.extend if opening == b"[" else whole.update)(run)
        return whole

    def _between(self, first: int, last: int) -> bytes:
        return self._data[self.places[first] + 1 : self.places[last]]
