"""A response that is generated while its client waits."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from tokenlane.apis.responses.turn import Turn
from tokenlane.apis.responses.writer import ResponseWriter
from tokenlane.apis.store.store import Store
from tokenlane.apis.transport import sse
from tokenlane.pipeline.events import Finished
from tokenlane.pipeline.reply import Reply

Json = dict[str, Any]


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join([b"event: %b\n%b" % (event["type"].encode(), sse(event)) for event in events])


class Foreground:
    def __init__(self, turn: Turn, reply: Reply, writer: ResponseWriter, store: Store) -> None:
        self._turn, self._reply, self._writer, self._store = turn, reply, writer, store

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
                    if self._turn.body.store:
                        await self._store.create(
                            writer.response, self._turn.inputs, self._turn.owner
                        )
                    writer.announce()
                yield writer.take()
