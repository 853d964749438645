"""Responses that are generated with no client attached.

Everything goes through the store, so any replica can poll, stream or cancel one.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tokenlane.apis.http.errors import as_request_error
from tokenlane.apis.http.replies import Start
from tokenlane.apis.openai.dialect import error_body
from tokenlane.apis.openai.responses.foreground import named_events
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.writer import ResponseWriter, failure_events
from tokenlane.apis.openai.store.store import LEASE_SECONDS, UNFINISHED, Store
from tokenlane.pipeline.errors import ServerError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply

_INTERVAL_SECONDS = 0.2
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class BackgroundResponses:
    """Those that this server is generating. Its length counts against the queue."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, job: ResponseJob, start: Start, writer: ResponseWriter) -> None:
        """Refusals are raised here, like those of any other request."""
        reply = await start()
        try:
            await self._store.create(writer.response, job.inputs, job.owner)
        except BaseException:
            reply.close()
            raise
        task = asyncio.create_task(self._work(job, reply, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def __len__(self) -> int:
        return len(self._tasks)

    async def finished(self) -> None:
        """Those that run now."""
        if self._tasks:
            await asyncio.wait(set(self._tasks))

    async def stop(self, seconds: float) -> None:
        """What is unfinished after that time reads as failed once its lease runs out."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _work(self, job: ResponseJob, reply: Reply, writer: ResponseWriter) -> None:
        generating = asyncio.create_task(_generate(reply, writer))
        unsaved: list[Json] = []
        saved_at = time.monotonic()
        try:
            while time.monotonic() - saved_at < LEASE_SECONDS:
                await asyncio.wait([generating], timeout=_INTERVAL_SECONDS)
                response = writer.response
                unsaved += writer.take()
                try:
                    still_ours = await self._store.advance(
                        response, job.inputs, unsaved, job.owner, job.addition
                    )
                except ServerError:  # The store may come back while the lease lasts.
                    await asyncio.sleep(_INTERVAL_SECONDS)
                    continue
                if not still_ours or response["status"] not in UNFINISHED:
                    return
                unsaved, saved_at = [], time.monotonic()
        finally:
            generating.cancel()
            reply.close()


async def _generate(reply: Reply, writer: ResponseWriter) -> None:
    writer.begin()
    try:
        async with aclosing(reply.events()) as steps:
            async for _, events in steps:
                for event in events:
                    writer.feed(event)
        writer.announce()
    except Exception as error:
        writer.fail(error_body(as_request_error(error))["error"])


class StoredEventStream:
    """Streams a background response's events from the store."""

    def __init__(self, store: Store, response: Json, after: int, owner: str) -> None:
        self._owner = owner
        self._store, self._response, self._after = store, response, after

    async def stream(self) -> AsyncGenerator[bytes, None]:
        response_id = self._response["id"]
        while True:
            events, last, running = await self._store.events_after(
                response_id, self._after, self._owner
            )
            if events:
                self._after = events[-1]["sequence_number"]
                yield named_events(events)
                if events[-1]["type"] in _FINAL_EVENTS:
                    return
            if not running:
                stored = await self._store.get(response_id, self._owner)
                if stored is None:
                    raise ServerError("The response was deleted.")
                if stored.response["status"] not in UNFINISHED:
                    final, _, _ = await self._store.events_after(response_id, last - 1, self._owner)
                    if not any(event["type"] in _FINAL_EVENTS for event in final):
                        yield named_events(
                            e
                            for e in _ending(stored.response, last + 1)
                            if e["sequence_number"] > self._after
                        )
                        return
                    if final[-1]["sequence_number"] <= self._after:
                        return
            await asyncio.sleep(_INTERVAL_SECONDS / 2)

    def failure(self, error: Json) -> bytes:
        cause = {"code": "server_error", "message": error["error"]["message"]}
        failed = self._response | {"status": "failed", "error": cause}
        return named_events(failure_events(failed, error["error"], self._after + 1))


def _ending(response: Json, number: int) -> list[Json]:
    """For a response that was cancelled or abandoned, whose server wrote no final event."""
    if response["status"] == "cancelled":  # The protocol has no event of that name.
        return [{"type": "response.incomplete", "sequence_number": number, "response": response}]
    return failure_events(
        response, response["error"] | {"type": "server_error", "param": None}, number
    )
