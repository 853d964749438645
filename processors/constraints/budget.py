"""The CPU time that reading a client's constraint, or checking a reply against it, may take."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

READING_SECONDS = 3.0

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class SchemaFault(Exception):
    """The schema itself is at fault. The message names the place."""


class OutOfTime(SchemaFault):
    """Its budget is spent."""


@contextmanager
def cpu_budget(seconds: float) -> Iterator[None]:
    """Of this thread, so a busy machine does not use it up. It never extends an outer one."""
    outer = _deadline.set(min(_deadline.get(), time.thread_time() + seconds))
    try:
        yield
    except RecursionError:
        raise SchemaFault("it is nested too deeply") from None
    finally:
        _deadline.reset(outer)


def check_time() -> float:
    """Gives the seconds that are left. Every loop over a client's schema must call it."""
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise OutOfTime("it is too complex to read within the time limit")
    return left
