"""Chooses the guessed tokens that a step tries, beside each sequence's real one.

A guess is kept only if the sampler, run as ever, picks that very token. So drafts change only the
speed, and on kernels whose sums depend on the batch, the rounding.
"""

from collections.abc import Iterable
from itertools import islice

from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.sequence import Sequence

_LONGEST = 15  # With the real token, the most that a CUDA graph takes of one sequence.
_LEAST_CHANCE = 0.3  # A row costs something, even where the costs cannot tell.
_FORCED_CHANCE = 0.9  # The text is certain, but not how the model cuts it into tokens.


class Drafter:
    def __init__(self, *, lookup: bool = True) -> None:
        self._lookup = lookup

    def draft(self, sequences: list[Sequence], room: int, costs: StepCosts) -> list[list[int]]:
        """At most `room` tokens in all: the likeliest, as long as they raise tokens per second."""
        drafts: list[list[int]] = [[] for _ in sequences]
        rows, expected = len(sequences), float(len(sequences))
        least = max(_worthwhile(rows, expected, costs), _LEAST_CHANCE)
        if room <= 0 or least > _FORCED_CHANCE:
            return drafts
        candidates = []
        for index, sequence in enumerate(sequences):
            chance, longest = (
                1.0,
                min(sequence.request.max_tokens - sequence.generated - 1, _LONGEST),
            )
            for depth, (token, odds) in enumerate(self._guesses(sequence, longest)):
                if (chance := chance * odds) < least:
                    break
                candidates.append((-chance, depth, index, token))
        for negated, _, index, token in sorted(candidates)[:room]:
            if -negated < _worthwhile(rows, expected, costs):
                break
            drafts[index].append(token)
            rows, expected = rows + 1, expected - negated
        return drafts

    def _guesses(self, sequence: Sequence, longest: int) -> Iterable[tuple[int, float]]:
        if sequence.matcher and (forced := sequence.matcher.forced_tokens(longest)):
            return [(token, 1 if depth else _FORCED_CHANCE) for depth, token in enumerate(forced)]
        return islice(sequence.lookup.guesses(), longest) if self._lookup else ()


def _worthwhile(rows: int, expected: float, costs: StepCosts) -> float:
    """The chance at which one more row just pays for its time."""
    return expected * (costs.seconds(rows + 1) / costs.seconds(rows) - 1)
