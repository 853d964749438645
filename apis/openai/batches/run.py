"""One batch, from wherever it was left to its files."""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from typing import Any

from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.openai.batches.dispatch import Dispatcher, next_page
from tokenlane.apis.openai.batches.lines import Line, read_lines, unsent
from tokenlane.apis.openai.store.batch_lease import BatchLease, LeaseLost, LineResult
from tokenlane.pipeline.errors import RequestError, ServerError

_SAVE_SECONDS = 0.5  # It also renews the lease, and learns of a cancellation.
_MOST_UNSAVED_BYTES = 2 << 20
_CANCELLED = RequestError(
    "The batch was cancelled before this request ended.", code="batch_cancelled"
)
_EXPIRED = RequestError("The batch expired before this request ended.", code="batch_expired")


class BatchRun:
    """A line may run again after a crash, but only one result is ever kept for it."""

    def __init__(
        self, lease: BatchLease, app: AdmissionMiddleware, concurrency: int, no_room: RequestError
    ) -> None:
        self._lease, self._app, self._no_room = lease, app, no_room
        self._dispatcher = Dispatcher(
            app, lease.owner, lease.batch["id"], concurrency, self._must_stop
        )
        self._unsaved: list[LineResult] = []
        self._unsaved_bytes = 0
        self._saving = asyncio.Lock()

    async def run(self) -> None:
        """If the store fails, the batch is left to whoever claims it next, this server included."""
        try:
            await self._run()
        except asyncio.CancelledError:
            with suppress(LeaseLost, ServerError):
                await self._save()
                await self._lease.release()
            raise
        except (LeaseLost, ServerError):
            pass

    async def _run(self) -> None:
        lease = self._lease
        if not self._must_stop():
            lines = await self._unanswered()
            await self._holding_lease(self._dispatcher.run(lines, self._deliver), stoppable=True)
        await self._save()
        counts = lease.batch["request_counts"]
        if counts["completed"] + counts["failed"] < counts["total"]:
            if not (cause := self._cause_to_end()):  # This server can no longer run it.
                await lease.release()
                return
            await self._holding_lease(self._fail_the_rest(cause))
            await self._save()
        if self._cause_to_end() is not _EXPIRED:
            await lease.begin_finalizing()
        file_ids = await self._holding_lease(lease.write_files())
        endings = {"cancelling": "cancelled", "in_progress": "expired", "finalizing": "completed"}
        await lease.finish(endings[lease.batch["status"]], file_ids)

    def _cause_to_end(self) -> RequestError | None:
        batch = self._lease.batch
        if batch["status"] == "cancelling":
            return _CANCELLED
        if batch["expires_at"] <= time.time():
            return _EXPIRED
        return None if self._lease.has_room else self._no_room

    def _must_stop(self) -> bool:
        """A reload may have taken away its key or its model."""
        app, owner, model = self._app, self._lease.owner, self._lease.batch["model"]
        known = not (owner and app.tenants) or owner in app.tenants
        served = not model or any(each.name == model for each in app.models)
        return bool(self._cause_to_end()) or not (known and served)

    async def _unanswered(self) -> Iterator[Line]:
        answered, file = await self._lease.answered_lines(), await self._lease.open_input()
        lines = read_lines(
            file, self._app.settings.limits.body_bytes(), self._lease.batch["endpoint"]
        )
        return (line for line in lines if line.number not in answered)

    async def _fail_the_rest(self, cause: RequestError) -> None:
        lines = await self._unanswered()
        while page := await asyncio.to_thread(next_page, lines):
            for line in page:
                await self._deliver(unsent(line, line.fault or cause))

    async def _holding_lease(
        self, work: Coroutine[Any, Any, Any], *, stoppable: bool = False
    ) -> Any:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=_SAVE_SECONDS))[0]:
                await self._save()
                if stoppable and self._must_stop():
                    return None
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _deliver(self, result: LineResult) -> None:
        self._unsaved.append(result)
        self._unsaved_bytes += len(result.body)
        if self._unsaved_bytes > _MOST_UNSAVED_BYTES:
            await self._save()

    async def _save(self) -> None:
        """Shielded: a write that was cancelled would go on in its thread, unseen."""

        async def save() -> None:
            async with self._saving:
                results, self._unsaved, self._unsaved_bytes = self._unsaved, [], 0
                await self._lease.save(results)

        await asyncio.shield(save())
