"""One step while it is being put together, and how much more it can take."""

from dataclasses import dataclass

from tokenlane.engine.fair_queue import Lane
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.sequence import Sequence

# While some sequences decode, a step takes in only as much of others' prompts as fits this time.
_PAUSE_SECONDS = 0.04
_LEAST_STEP_TOKENS = 32  # With fewer, reading the weights would take most of a CPU's time.
_LEAST_PROMPT_TOKENS = 16
_SHORT_PROMPT_TOKENS = 64
_BACKGROUND_SLOWDOWN = 1.15  # how much longer a step may take for the background rows in it


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """The most that one step may hold."""

    tokens: int
    sequences: int
    logit_rows: int  # at least `sequences`
    stretch: int = 0  # more tokens, to take in an image whose tokens need each other

    @property
    def rows(self) -> int:
        return self.tokens + self.stretch


class StepPlan:
    """It takes on the live lanes first, and then the background ones."""

    def __init__(self, budget: Budget, costs: StepCosts) -> None:
        self._budget, self._costs = budget, costs
        self.decoding: dict[Lane[Sequence], list[Sequence]] = {}
        self.begun: dict[Lane[Sequence], list[Sequence]] = {}  # admitted, with more prompt to read
        self.prompts: dict[Sequence, Chunk] = {}
        self.preempted: set[Sequence] = set()
        self.blocked: set[Lane[Sequence]] = set()  # those that admit no more
        self._lanes: set[Lane[Sequence]] = set()  # those taken on
        self._overtaken: set[Lane[Sequence]] = set()  # by a prompt that this step finishes
        self._decoded = self._prompt_tokens = self._prompt_logit_rows = 0
        self._most_tokens, self._beside_live = budget.tokens, False

    def take_on(self, lanes: list[Lane[Sequence]]) -> None:
        used, self._lanes = self._decoded + self._prompt_tokens, {*self._lanes, *lanes}
        self._beside_live = used > 0
        if self._beside_live:
            # At least one row, so that a batch goes on under a steady load.
            cheap = self._costs.rows_within(self._costs.seconds(used) * _BACKGROUND_SLOWDOWN)
            self._most_tokens = min(max(cheap, used + 1), self._budget.tokens)
        for lane in sorted(lanes, key=Lane.turn):
            del self.decoding[lane][max(min(self._left(self._most_tokens)), 0) :]
            self._decoded += len(self.decoding[lane])
        if self._decoded and not self._beside_live:
            timely = self._costs.rows_within(_PAUSE_SECONDS)
            least = max(_LEAST_STEP_TOKENS, self._decoded + _LEAST_PROMPT_TOKENS)
            self._most_tokens = min(self._budget.tokens, max(timely, least))

    def room(self, lane: Lane[Sequence]) -> tuple[int, int]:
        """In tokens and in rows of logits.

        A tenant that is behind may read a short prompt, or as much as those ahead of it decode.
        Not if it fell behind only by this step's prompt, whose first token it would hold up.
        """
        most, ahead = self._most_tokens, self._ahead_of(lane)
        if ahead and not self._beside_live and lane not in self._overtaken:
            owed = max(sum(len(self.decoding[x]) for x in ahead), _SHORT_PROMPT_TOKENS)
            most = min(max(most, self._decoded + owed), self._budget.tokens)
        return self._left(most)

    def is_open_to(self, lane: Lane[Sequence]) -> bool:
        """If decoding alone fills the step, a preemption may still make room."""
        return min(self.room(lane)) > 0 or not (self.prompts or self._beside_live or self.preempted)

    def draft_room(self) -> int:
        return min(self._left(self._most_tokens))

    def add_prompt(self, lane: Lane[Sequence], sequence: Sequence, chunk: Chunk) -> None:
        self.begun[lane].remove(sequence)
        self.prompts[sequence] = chunk
        self._prompt_tokens += chunk.end - chunk.start
        self._prompt_logit_rows += chunk.logit_rows
        if chunk.end == len(sequence.tokens):
            self._overtaken.update(self._ahead_of(lane))

    def drop(self, lane: Lane[Sequence], sequence: Sequence) -> None:
        self.preempted.add(sequence)
        if sequence in self.decoding.get(lane, ()):
            self.decoding[lane].remove(sequence)
            self._decoded -= lane in self._lanes
        elif sequence in self.begun.get(lane, ()):
            self.begun[lane].remove(sequence)

    def _ahead_of(self, lane: Lane[Sequence]) -> list[Lane[Sequence]]:
        return [x for x in self._lanes if x.turn() > lane.turn()]

    def _left(self, most_tokens: int) -> tuple[int, int]:
        tokens, logit_rows = self._prompt_tokens, self._prompt_logit_rows
        return (
            most_tokens - self._decoded - tokens,
            self._budget.logit_rows - self._decoded - logit_rows,
        )
