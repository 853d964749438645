"""A response that is generated while its client waits."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from tokenlane.apis.http.sse import sse
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.writer import ResponseWriter
from tokenlane.apis.openai.store.store import Store
from tokenlane.pipeline.events import Finished
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join([b"event: %b\n%b" % (event["type"].encode(), sse(event)) for event in events])


class ForegroundEncoder:
    """Stores a response before it tells the client that it is complete."""

    def __init__(
        self, job: ResponseJob, reply: Reply, writer: ResponseWriter, store: Store
    ) -> None:
        self._job, self._reply, self._writer, self._store = job, reply, writer, store

    async def whole(self) -> Json:
        async with aclosing(self._batches()) as batches:
            async for _ in batches:
                pass
        return self._writer.response

    async def stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._batches()) as batches:
            async for events in batches:
                if events:
                    yield named_events(events)

    def failure(self, error: Json) -> bytes:
        self._writer.fail(error["error"])
        return named_events(self._writer.take())

    async def _batches(self) -> AsyncGenerator[list[Json], None]:
        writer = self._writer
        writer.begin()
        yield writer.take()
        async with aclosing(self._reply.events()) as steps:
            async for _, events in steps:
                for event in events:
                    writer.feed(event)
                if events and isinstance(events[-1], Finished):
                    if self._job.body.store:
                        await self._store.create(writer.response, self._job.inputs, self._job.owner)
                    writer.announce()
                yield writer.take()
