"""The server's loop that finds batches to run."""

import asyncio
import logging
from contextlib import suppress

from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.openai.batches.run import BatchRun
from tokenlane.apis.openai.store.batches import Batches
from tokenlane.apis.openai.store.files import Files
from tokenlane.pipeline.errors import ServerError

logger = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 4  # and one of each owner that has none among them
_POLL_SECONDS = 1
_SWEEP_SECONDS = 60


class BatchRunner:
    """Takes new batches, and those whose server has died. It also sweeps away what has expired."""

    def __init__(self, batches: Batches, files: Files, concurrency: int) -> None:
        self._batches, self._files, self.concurrency = batches, files, concurrency
        self._running: dict[asyncio.Task[None], str] = {}  # with their owners
        self._due = asyncio.Event()

    def wake(self) -> None:
        self._due.set()

    async def serve(self, app: AdmissionMiddleware) -> None:
        """Until cancelled. It then saves what has been answered, and gives its batches back."""
        sweeping = asyncio.create_task(self._sweep())
        try:
            while True:
                self._due.clear()
                with suppress(ServerError):  # It is logged, and the next round tries again.
                    await self._claim(app)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._due.wait()
        finally:
            for task in (tasks := [sweeping, *self._running]):
                task.cancel()
            await asyncio.wait(tasks)

    async def _claim(self, app: AdmissionMiddleware) -> None:
        while not app.draining:
            models = ["", *(model.name for model in app.models if model.executor.healthy)]
            busy, full = set(self._running.values()), len(self._running) >= _BATCHES_AT_ONCE
            closing = len(self._running) - len(busy) < 2 * _BATCHES_AT_ONCE
            lease = await self._batches.claim(
                models, list(app.tenants), busy if full else (), closing=closing
            )
            if lease is None:
                return
            run = BatchRun(lease, app, self.concurrency, self._files.no_room())
            self._running[task := asyncio.create_task(run.run())] = lease.owner
            task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self.wake()
        if error := not task.cancelled() and task.exception():
            logger.error("A batch failed, and will be taken up again", exc_info=error)

    async def _sweep(self) -> None:
        while True:
            with suppress(ServerError):
                await self._batches.sweep()
                await self._files.sweep()
            await asyncio.sleep(_SWEEP_SECONDS)
