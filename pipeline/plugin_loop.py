"""Event loops for async plugins, apart from the server's: they cannot stall its streams."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_THREADS = 256  # for plugins' own `to_thread`


class PluginLoop:
    """Its thread begins with its first work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = asyncio.Event()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._loop is None:
                self._loop = uvloop.new_event_loop()
                self._loop.set_default_executor(ThreadPoolExecutor(_THREADS))
                threading.Thread(target=self._run, name="plugins", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait_for(self, work: Awaitable[T]) -> T:
        """Blocks."""

        async def run() -> T | SystemExit:
            try:
                return await work
            except SystemExit as leaving:  # It would stop the loop.
                return leaving

        if isinstance(result := self.submit(run()).result(), SystemExit):
            raise result
        return result

    def close(self) -> None:
        """Cancels what still runs on it."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._closing.set)

    def _run(self) -> None:
        loop = self._loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._closing.wait())


# A processor that runs later steps (`count_tokens`) blocks its own loop, so they get the next one.
_loops: dict[int, PluginLoop] = {}
_thread = threading.local()


def wait_for(work: Awaitable[T]) -> T:
    """On the loop that processors share."""
    depth = getattr(_thread, "depth", 0)

    async def run() -> T:
        _thread.depth = depth + 1
        return await work

    return _loops.setdefault(depth, PluginLoop()).wait_for(run())
