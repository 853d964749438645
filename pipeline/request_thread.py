"""What a step that works for a request in a thread can know of it, and how it waits."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

from tokenlane.pipeline.errors import ServerError
from tokenlane.pipeline.observer import RequestObserver

T = TypeVar("T")

current_observer: ContextVar[RequestObserver] = ContextVar("observer")  # in the first stage
_abandoned: ContextVar[Future[Any]] = ContextVar("abandoned")


async def in_thread(work: Callable[[], T]) -> T:
    """A thread cannot be cancelled, but what it waits for in `on_loop` is."""
    abandoned = Future[None]()

    def run() -> T:
        _abandoned.set(abandoned)
        return work()

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set_result(None)


def on_loop(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Blocks until it is done there, or until the request is given up."""
    job = asyncio.run_coroutine_threadsafe(work, loop)
    ended = Future[Any]()  # `wait` does not notice that a job like this one was cancelled.
    job.add_done_callback(ended.set_result)
    wait([ended, _abandoned.get(ended)], return_when=FIRST_COMPLETED)
    if job.cancel():
        raise ServerError("The request was cancelled.", status=503)
    return job.result()
