"""Speculative decoding: chooses the draft tokens that a step tries after each sequence's last.

One is kept only if the sampler, run as ever, picks that very token. So drafts change only the
speed, and on kernels whose sums depend on the batch, the rounding.
"""

from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.sequence import Sequence

_LONGEST = 15  # With the real token, the most that a CUDA graph takes of one sequence.
_LEAST_CHANCE = 0.3  # A row costs something, even where the costs cannot tell.
_FORCED_CHANCE = 0.9  # The text is certain, but not how the model cuts it into tokens.


class Drafter:
    """Drafts from the text that a grammar forces, or else by prompt lookup."""

    def __init__(self, *, lookup: bool = True) -> None:
        self._lookup = lookup

    def draft(self, sequences: list[Sequence], room: int, costs: StepCosts) -> dict[int, list[int]]:
        """By place in `sequences`. The likeliest `room` tokens, while they raise the speed."""
        drafts: dict[int, list[int]] = {}
        rows, expected = len(sequences), float(len(sequences))
        least = max(_worthwhile(rows, expected, costs), _LEAST_CHANCE)
        if room <= 0 or least > _FORCED_CHANCE:
            return drafts
        candidates = []
        for place, sequence in enumerate(sequences):
            if proposed := self._propose(sequence, least):
                candidates += [
                    (-chance, depth, place, token) for depth, (token, chance) in enumerate(proposed)
                ]
        for negated, _, place, token in sorted(candidates)[:room]:
            if -negated < _worthwhile(rows, expected, costs):
                break
            drafts.setdefault(place, []).append(token)
            rows, expected = rows + 1, expected - negated
        return drafts

    def _propose(self, sequence: Sequence, least: float) -> list[tuple[int, float]]:
        """Each with the chance that it and all before it are right."""
        pending = sequence.pending
        most = min(sequence.request.max_tokens - sequence.generated - 1, pending + _LONGEST)
        if sequence.matcher and (forced := sequence.matcher.forced_tokens(most)):
            proposed = [(token, _FORCED_CHANCE) for token in forced]
        else:
            proposed = sequence.lookup.propose(most, least) if self._lookup else []
        if not (proposed and pending):
            return proposed
        # If they are right, the step in flight gives those that its draft shares, and one more.
        shared = 0
        for (token, _), drafted in zip(proposed, sequence.pending_draft, strict=False):
            if token != drafted:
                break
            shared += 1
        return proposed[shared + 1 :][: most - pending]


def _worthwhile(rows: int, expected: float, costs: StepCosts) -> float:
    """The chance at which one more row just pays for its time."""
    return expected * (costs.seconds(rows + 1) / costs.seconds(rows) - 1)
