"""Guessing a sequence's next tokens from an earlier place where it ran the same way."""

from array import array
from collections.abc import Iterator

_TOKEN_BYTES = array("I").itemsize
_SEARCHED_LENGTHS = (2, 3, 5, 9, 17)
# How often a match goes on, by the bit length of (its length - 1), until the sequence shows better.
_FIRST_CHANCES = (0.0, 0.25, 0.45, 0.65, 0.8, 0.9)
_LEARNING_RATE = 0.15


class Lookup:
    """Keeps score even of guesses that were not run, so it backs off and recovers at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own, which grow
        self._packed = bytearray()
        self._chances = list(_FIRST_CHANCES)
        self._source = 0  # The `_matched` tokens before it equal the sequence's last.
        self._matched = 0

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Without end: each token, and its chance if those before it were right."""
        if not self._matched:
            self._search()
        period, ahead = len(self._tokens) - self._source, 0
        while self._matched:
            token = self._tokens[self._source + ahead % period]
            yield token, self._chances[_kind(self._matched + ahead)]
            ahead += 1

    def observe(self, token_id: int) -> None:
        if self._matched:
            kind, right = _kind(self._matched), self._tokens[self._source] == token_id
            self._chances[kind] += _LEARNING_RATE * (right - self._chances[kind])
            self._source += 1
            self._matched = self._matched + 1 if right else 0

    def _search(self) -> None:
        """For the latest of the longest matches."""
        packed = self._packed
        packed += array("I", self._tokens[len(packed) // _TOKEN_BYTES :])
        end = len(packed) - _TOKEN_BYTES
        for length in _SEARCHED_LENGTHS:
            start = packed.rfind(packed[-length * _TOKEN_BYTES :], 0, end)
            if start < 0 or start % _TOKEN_BYTES:
                return
            end = start + length * _TOKEN_BYTES
            self._source, self._matched = end // _TOKEN_BYTES, length


def _kind(matched: int) -> int:
    return min((matched - 1).bit_length(), len(_FIRST_CHANCES) - 1)
