"""One event loop for all async processors, apart from the server's: they cannot stall streams."""

import asyncio
import threading
from collections.abc import Awaitable

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def wait_for(work: Awaitable[None]) -> None:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="processors", daemon=True).start()

    async def run() -> None:
        await work

    asyncio.run_coroutine_threadsafe(run(), _loop).result()
