"""Keeps the passes of Python's collector short, since each stops every thread.

It runs when so many more objects were made than freed, and may take a microsecond for each.
"""

import asyncio
import gc
import time
from collections.abc import Sized

# With the usual 700, each round of many streams would collect. A middle pass walks 80,000 objects.
_THRESHOLDS = (20_000, 2, 300)
_IDLE_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 300
_OBJECTS_PER_VALUE = 3  # as decoded, as read, and in a copy
_MOST_THRESHOLD = 1 << 30  # It is a C int.
_FEW_VALUES = 10_000
_GRACE_SECONDS = 10


def start() -> None:
    gc.freeze()  # Or each full pass would walk the imports.
    gc.set_threshold(*_THRESHOLDS)
    gc.enable()


class FullPasses:
    """One walks every open request, so it waits for a moment when there is none."""

    def __init__(self, requests: Sized) -> None:
        self._requests, self._last = requests, time.monotonic()

    def consider(self) -> None:
        """As a request ends."""
        if self._is_due():
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._collect)

    def _is_due(self) -> bool:
        if self._requests and time.monotonic() - self._last < _LONGEST_WAIT_SECONDS:
            return False
        # Only after a middle pass, and not while a large body may be held.
        return gc.get_count()[2] > 0 and gc.get_threshold() == _THRESHOLDS

    def _collect(self) -> None:
        if self._is_due():
            gc.collect()
            self._last = time.monotonic()


def allow_for(values: int) -> int:
    """A large body holds no cycles. Gives what must be withdrawn once its request has ended."""
    if values <= _FEW_VALUES:
        return 0
    threshold = gc.get_threshold()[0]
    allowance = min(values * _OBJECTS_PER_VALUE, _MOST_THRESHOLD - threshold)
    gc.set_threshold(threshold + allowance)
    return allowance


def withdraw(allowance: int) -> None:
    """After a while, as the inspector may not have let go of the request yet."""
    asyncio.get_running_loop().call_later(
        _GRACE_SECONDS, lambda: gc.set_threshold(gc.get_threshold()[0] - allowance)
    )
