"""Events from one thread's loop to another's."""

import asyncio
from collections.abc import Iterable
from threading import Lock, get_ident

from tokenlane.pipeline.events import Event


class Channel:
    """Its maker is its one reader, and takes all that has gathered. Writing never waits."""

    def __init__(self) -> None:
        self.unread: list[Event] = []
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._lock = Lock()
        self._loop, self._thread = asyncio.get_running_loop(), get_ident()

    def put(self, events: Iterable[Event]) -> None:
        with self._lock:
            self.unread += events
            waiter, self._waiter = self._waiter, None
        if waiter and get_ident() == self._thread:
            _wake(waiter)
        elif waiter:
            self._loop.call_soon_threadsafe(_wake, waiter)

    def fail(self, error: Exception) -> None:
        """The reader gets it after the events before it. Only the first counts."""
        self._error = self._error or error
        self.put(())

    async def take(self) -> list[Event]:
        while True:
            with self._lock:
                if events := self.unread:
                    self.unread = []
                    return events
                if self._error:
                    raise self._error
                waiter = self._waiter = self._loop.create_future()
            try:
                await waiter
            finally:
                self._waiter = None


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
