"""Keeps Python's collector from walking large bodies, which hold no cycles.

It runs when so many more objects were made than freed, and stops every thread while it does.
"""

import asyncio
import gc

_OBJECTS_PER_VALUE = 3  # as decoded, as read, and in a copy
_MOST_THRESHOLD = 1 << 30  # It is a C int.
_FEW_VALUES = 10_000
_GRACE_SECONDS = 10


def allow_for(values: int) -> int:
    """Gives what must be withdrawn once their request has ended."""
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
