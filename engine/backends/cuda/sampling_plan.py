"""The host's half of sampling: what each row of logits needs, as arrays for one upload."""

from collections import Counter, defaultdict
from collections.abc import Sequence as Rows
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenlane.engine.backends.cuda.transfer import Arrays
from tokenlane.engine.sampling.sampler import is_greedy, unwanted_tokens
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import Turn


@dataclass
class _Memory:
    prompt_ids: NDArray[np.int64] | None = None
    # The n-th token uses the n-th number, however often it is drawn. So drafts change nothing.
    shares: list[float] = field(default_factory=list)


class Planner:
    """A turn has a row for its next token and one after each guess, as if that guess were right."""

    def __init__(self) -> None:
        self._memories: WeakKeyDictionary[Sequence, _Memory] = WeakKeyDictionary()

    def plan(self, turns: Rows[Turn], vocabulary: int) -> Arrays:
        """An array is left out if no row needs it. A `place` is row * vocabulary + token id."""
        plan, row = _Plan(vocabulary), 0
        for turn in turns:
            sequence, count = turn.sequence, 1 + len(turn.draft)
            plan.add(np.int64, rows=range(turn.row, turn.row + count))
            if sequence.matcher:
                plan.add(np.int64, masked_rows=range(row, row + count))
                plan.add(np.uint8, masks=sequence.matcher.bitmasks(turn.draft))
            for depth in range(count):
                self._plan_penalties(plan, row, sequence, turn.draft[:depth])
                self._plan_draw(plan, row, sequence, sequence.generated + depth)
                if sequence.request.logprobs is not None:
                    plan.add(np.int64, reported_rows=[row])
                    if labels := sequence.request.label_token_ids:
                        scored = len(plan.parts["reported_rows"]) - 1
                        plan.add_places("label_places", scored, labels)
                row += 1
        return {name: np.concatenate(parts) for name, parts in plan.parts.items()}

    def _plan_penalties(
        self, plan: "_Plan", row: int, sequence: Sequence, guesses: Rows[int]
    ) -> None:
        request, counts = sequence.request, sequence.output_counts
        counted = request.presence_penalty or request.frequency_penalty
        if guesses and (counted or request.repetition_penalty != 1):
            counts = counts + Counter(guesses)
        if request.repetition_penalty != 1:
            memory = self._memories.setdefault(sequence, _Memory())
            if memory.prompt_ids is None:
                memory.prompt_ids = np.unique(request.token_ids)
            # An id that is there twice gets the same value twice.
            seen = np.concatenate((memory.prompt_ids, np.fromiter(counts, np.int64)))
            plan.add_places("repeated_places", row, seen)
            plan.add(
                np.float64, repetition_penalties=np.full(len(seen), request.repetition_penalty)
            )
        if counts and counted:
            times = np.fromiter(counts.values(), np.float32)
            penalties = times * request.frequency_penalty + request.presence_penalty
            plan.shift(row, np.fromiter(counts, np.int64), -penalties)
        if request.logit_bias:
            plan.shift(row, *zip(*request.logit_bias, strict=True))
        unwanted, penalty = unwanted_tokens(sequence, sequence.generated + len(guesses))
        if unwanted:
            plan.shift(row, list(unwanted), [-penalty] * len(unwanted))

    def _plan_draw(self, plan: "_Plan", row: int, sequence: Sequence, number: int) -> None:
        if is_greedy(request := sequence.request):
            return
        shares = self._memories.setdefault(sequence, _Memory()).shares
        while len(shares) <= number:
            shares.append(1 - sequence.random.random())
        if request.top_k or request.top_p < 1 or request.min_p:
            plan.add(np.int64, filtered_draws=[len(plan.parts["drawn_rows"])])
            plan.add(np.float32, filters=[(request.top_k, request.top_p, request.min_p)])
        plan.add(np.int64, drawn_rows=[row])
        plan.add(np.float32, temperatures=[[request.temperature]])
        plan.add(np.float64, shares=[[shares[number]]])


class _Plan:
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self.parts: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)

    def add(self, dtype: type[np.generic], **parts: ArrayLike) -> None:
        for name, part in parts.items():
            self.parts[name].append(np.asarray(part, dtype))

    def add_places(self, name: str, row: int, token_ids: ArrayLike) -> None:
        ids = np.asarray(token_ids, np.int64)
        # On the device, an index out of range is a fault that the process cannot recover from.
        if ids.min() < 0 or ids.max() >= self._vocabulary:
            raise IndexError("a token id is outside the model's vocabulary")
        self.parts[name].append(ids + row * self._vocabulary)

    def shift(self, row: int, token_ids: ArrayLike, amounts: ArrayLike) -> None:
        self.add_places("shifted_places", row, token_ids)
        self.add(np.float32, shifts=amounts)
