"""An event loop for async processors, apart from the server's: they cannot stall streams."""

import asyncio
import threading
from collections.abc import Awaitable

_lock = threading.Lock()
# A processor that runs later steps (`count_tokens`) blocks its own loop, so they get the next one.
_loops: list[asyncio.AbstractEventLoop] = []
_thread = threading.local()


def wait_for(work: Awaitable[None]) -> None:
    depth = getattr(_thread, "depth", 0)
    with _lock:
        if depth == len(_loops):
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[-1].run_forever, name="processors", daemon=True).start()

    async def run() -> SystemExit | None:
        _thread.depth = depth + 1
        try:
            await work
        except SystemExit as leaving:  # It would stop the loop.
            return leaving
        return None

    if leaving := asyncio.run_coroutine_threadsafe(run(), _loops[depth]).result():
        raise leaving
