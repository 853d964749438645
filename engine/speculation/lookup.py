"""Prompt lookup: drafting next tokens from an earlier place where a sequence ran the same way."""

from array import array

_LONGEST_MATCH = 17  # A longer one tells no more.
_MOST_CANDIDATES = 16  # of the latest places, so that a search takes as long in any context
# How often a match goes on, by the bit length of (its length - 1), until the sequence shows better.
_FIRST_CHANCES = (0.0, 0.25, 0.45, 0.65, 0.8, 0.9)
_LEARNING_RATE = 0.15


class PromptLookup:
    """Keeps score even of drafts that were not run, so it backs off and recovers at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own, which grow
        # A hash chain over pairs of tokens. A place is where a pair ends, and 0 is none.
        self._latest: dict[int, int] = {}
        self._earlier = array("I", (0, 0))
        self._chances = list(_FIRST_CHANCES)
        self._source = 0  # The `_matched` tokens before it equal the sequence's last.
        self._matched = 0

    def propose(self, most: int, least_chance: float) -> list[tuple[int, float]]:
        """Each token, and the chance that it and all before it are right."""
        proposed: list[tuple[int, float]] = []
        if self._matched or self._search():
            period, chance = len(self._tokens) - self._source, 1.0
            for ahead in range(most):
                if (chance := chance * self._chances[_kind(self._matched + ahead)]) < least_chance:
                    break
                proposed.append((self._tokens[self._source + ahead % period], chance))
        return proposed

    def observe(self, token_id: int) -> None:
        if self._matched:
            kind, right = _kind(self._matched), self._tokens[self._source] == token_id
            self._chances[kind] += _LEARNING_RATE * (right - self._chances[kind])
            self._source += 1
            self._matched = self._matched + 1 if right else 0

    def _search(self) -> bool:
        """For the latest of the longest matches."""
        tokens, latest, earlier = self._tokens, self._latest, self._earlier
        for place in range(len(earlier), len(tokens) + 1):
            pair = tokens[place - 2] << 32 | tokens[place - 1]
            earlier.append(latest.get(pair, 0))
            latest[pair] = place
        place, tried = earlier[-1], 0
        while place and tried < _MOST_CANDIDATES and self._matched < _LONGEST_MATCH:
            length, longest = 2, min(place, _LONGEST_MATCH)
            while length < longest and tokens[place - 1 - length] == tokens[-1 - length]:
                length += 1
            if length > self._matched:
                self._source, self._matched = place, length
            place, tried = earlier[place], tried + 1
        return tried > 0


def _kind(matched: int) -> int:
    return min((matched - 1).bit_length(), len(_FIRST_CHANCES) - 1)
