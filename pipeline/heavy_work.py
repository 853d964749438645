"""Few threads may do long work in Python at once.

The event loop needs the GIL for each thing that it does, and waits for every busy thread in turn.
Small requests pass by, so they never wait for large ones.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from threading import BoundedSemaphore
from typing import TypeVar

from tokenlane.pipeline.request import Chat, InputRequest

T = TypeVar("T")

_THREADS = BoundedSemaphore(2)
_LIGHT_CHARACTERS = 256 << 10
_AS_CHARACTERS = 512  # the work on a message, a part or a tool
_WORK_SECONDS, _PAUSE_SECONDS = 0.01, 0.0002


def heavy_work() -> AbstractContextManager[object]:
    """Waits for a turn, unless on an event loop. It must not be nested, or hold a plugin's call."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _THREADS
    return nullcontext()


def work_on(request: InputRequest) -> AbstractContextManager[object]:
    """The same, if it is a large chat."""
    if not isinstance(chat := request.payload, Chat):
        return nullcontext()
    size = _AS_CHARACTERS * (len(chat.messages) + len(chat.tools or ()))
    for message in chat.messages:
        if isinstance(content := message.content, str | list):
            size += len(content) * (1 if isinstance(content, str) else _AS_CHARACTERS)
    return heavy_work() if size > _LIGHT_CHARACTERS else nullcontext()


def with_pauses(items: Iterable[T]) -> Iterator[T]:
    """A thread that often drops the GIL for an instant is never made to hand it over."""
    due = time.perf_counter() + _WORK_SECONDS
    for item in items:
        if time.perf_counter() > due:
            time.sleep(_PAUSE_SECONDS)
            due = time.perf_counter() + _WORK_SECONDS
        yield item
