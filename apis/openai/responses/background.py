"""Responses that are generated with no client attached.

Everything goes through the store, so any replica can poll, stream or cancel one.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from tokenlane.apis.http.errors import as_request_error
from tokenlane.apis.http.replies import Start, in_chunks
from tokenlane.apis.openai.dialect import error_body
from tokenlane.apis.openai.responses.foreground import named_pieces
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.writer import ResponseWriter, failure_events
from tokenlane.apis.openai.store.leases import OUTAGE_SECONDS, UNFINISHED
from tokenlane.apis.openai.store.store import Store
from tokenlane.pipeline.errors import ServerError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 2.0
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class BackgroundResponses:
    """Those that this server is generating."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by the id of its response

    async def start(
        self, job: ResponseJob, start: Start, writer: ResponseWriter
    ) -> "asyncio.Task[None]":
        """Refusals are raised here, like those of any other request."""
        reply = await start()
        try:
            await self._store.create(writer.response, job.inputs, job.owner)
        except BaseException:
            reply.close()
            raise
        response_id = writer.response["id"]
        task = self._tasks[response_id] = asyncio.create_task(self._work(job, reply, writer))
        task.add_done_callback(lambda _: self._tasks.pop(response_id))
        return task

    async def end(self, response_id: str) -> None:
        """One that has been cancelled or deleted, so that its place is free for the next."""
        if task := self._tasks.get(response_id):
            task.cancel()
            await asyncio.wait([task])

    async def finished(self) -> None:
        """Those that run now."""
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def stop(self, seconds: float) -> None:
        """What is unfinished after that time reads as failed once its lease runs out."""
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=seconds)
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _work(self, job: ResponseJob, reply: Reply, writer: ResponseWriter) -> None:
        changed = asyncio.Event()
        generating = asyncio.create_task(_generate(reply, writer, changed))
        saving = asyncio.create_task(self._save(job, writer, generating, changed))
        try:
            with self._store.leases.holding(writer.response["id"], saving.cancel):
                await asyncio.wait([saving])
            if not saving.cancelled():
                saving.result()
        finally:
            saving.cancel()
            generating.cancel()
            reply.close()

    async def _save(
        self,
        job: ResponseJob,
        writer: ResponseWriter,
        generating: asyncio.Task[None],
        changed: asyncio.Event,
    ) -> None:
        """Writes only when there is news. While the store is out, generation goes on."""
        while await changed.wait():
            await asyncio.wait([generating], timeout=_INTERVAL_SECONDS)
            changed.clear()
            response, events = writer.response, writer.take()
            if events and not await self._advance(job, response, events):
                return
            if events and response["status"] not in UNFINISHED:
                return

    async def _advance(self, job: ResponseJob, response: Json, events: list[Json]) -> bool:
        deadline, pause = time.monotonic() + OUTAGE_SECONDS, _INTERVAL_SECONDS
        while time.monotonic() < deadline:
            with suppress(ServerError):
                return await self._store.advance(
                    response, job.inputs, events, job.owner, job.addition
                )
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        logger.error("The background response %s is lost: it cannot be stored.", response["id"])
        return False


async def _generate(reply: Reply, writer: ResponseWriter, changed: asyncio.Event) -> None:
    writer.begin()
    changed.set()
    try:
        async with aclosing(reply.events()) as steps:
            async for _, events in steps:
                for event in events:
                    writer.feed(event)
                changed.set()
        writer.announce()
    except Exception as error:
        writer.fail(error_body(as_request_error(error))["error"])
    changed.set()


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
                async for chunk in in_chunks(named_pieces(events)):
                    yield chunk
                if events[-1]["type"] in _FINAL_EVENTS:
                    return
                if self._after < last:
                    continue
            if not running:
                stored = await self._store.get(response_id, self._owner)
                if stored is None:
                    raise ServerError("The response was deleted.")
                if stored.response["status"] not in UNFINISHED:
                    final, _, _ = await self._store.events_after(response_id, last - 1, self._owner)
                    if not any(event["type"] in _FINAL_EVENTS for event in final):
                        ending = _ending(stored.response, last + 1)
                        unsent = (e for e in ending if e["sequence_number"] > self._after)
                        async for chunk in in_chunks(named_pieces(unsent)):
                            yield chunk
                        return
                    if final[-1]["sequence_number"] <= self._after:
                        return
            await asyncio.sleep(_INTERVAL_SECONDS / 2)

    def failure(self, error: Json) -> bytes:
        cause = {"code": "server_error", "message": error["error"]["message"]}
        failed = self._response | {"status": "failed", "error": cause}
        return b"".join(named_pieces(failure_events(failed, error["error"], self._after + 1)))


def _ending(response: Json, number: int) -> list[Json]:
    """For a response that was cancelled or abandoned, whose server wrote no final event."""
    if response["status"] == "cancelled":  # The protocol has no event of that name.
        return [{"type": "response.incomplete", "sequence_number": number, "response": response}]
    return failure_events(
        response, response["error"] | {"type": "server_error", "param": None}, number
    )
