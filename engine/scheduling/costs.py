"""How long a step takes on this machine, learnt from the steps so far."""

from math import hypot, sqrt

_FIRST_BALANCE = 6  # rows at which arithmetic takes as long as reading the weights, on a CPU
_LEARNING_RATE = 0.4


class StepCosts:
    """Memory limits a small step and arithmetic a large one: hypot(floor, per_row * rows)."""

    def __init__(self) -> None:
        self._floor, self._per_row = _FIRST_BALANCE * 1e-3, 1e-3
        self._observed = False

    def seconds(self, rows: int) -> float:
        return hypot(self._floor, self._per_row * rows)

    def rows_within(self, seconds: float) -> int:
        return int(sqrt(max(seconds**2 - self._floor**2, 0)) / self._per_row)

    def observe(self, rows: int, seconds: float) -> None:
        error = max(seconds, 1e-6) / self.seconds(rows)
        if not self._observed:
            self._floor, self._per_row = self._floor * error, self._per_row * error
            self._observed = True
            return
        # Each term takes the blame for its share of the time. One stall must not change much.
        share = (self._per_row * rows / self.seconds(rows)) ** 2
        error = min(max(error, 0.25), 2) ** _LEARNING_RATE
        self._floor *= error ** (1 - share)
        self._per_row *= error**share
