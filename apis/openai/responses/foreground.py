"""A response that is generated while its client waits."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing

from tokenlane.apis.http.replies import in_chunks
from tokenlane.apis.http.sse import sse, sse_pieces
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.writer import ResponseWriter
from tokenlane.apis.openai.store.store import Store
from tokenlane.pipeline.events import Event, Finished
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join([b"event: %b\n%b" % (event["type"].encode(), sse(event)) for event in events])


def named_pieces(events: Iterable[Json]) -> Iterator[bytes]:
    """The same, for events that may hold a `LongArray`."""
    for event in events:
        yield b"event: %b\n" % event["type"].encode()
        yield from sse_pieces(event)


class ForegroundEncoder:
    """Stores a response before it tells the client that it is complete."""

    def __init__(
        self, job: ResponseJob, reply: Reply, writer: ResponseWriter, store: Store
    ) -> None:
        self._job, self._reply, self._writer, self._store = job, reply, writer, store
        self._interrupted = False
        self._waiting: asyncio.Timeout | None = None  # for the next step

    @property
    def response(self) -> Json:
        return self._writer.response

    async def whole(self) -> Json:
        async with aclosing(self.batches()) as batches:
            async for _ in batches:
                pass
        return self._writer.response

    async def stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.batches()) as batches:
            async for events in batches:
                if self._job.body.wants_logprobs:  # The last events each repeat them all.
                    async for chunk in in_chunks(named_pieces(events)):
                        if chunk:
                            yield chunk
                elif events:
                    yield named_events(events)

    def failure(self, error: Json) -> bytes:
        self._writer.fail(error["error"])
        return b"".join(named_pieces(self._writer.take()))

    def interrupt(self) -> None:
        """Also in the middle of a step, since a prompt may take minutes."""
        if self._waiting and not self._interrupted:
            self._waiting.reschedule(0)
        self._interrupted = True

    async def batches(
        self, stops: Callable[[Sequence[Event]], bool] = lambda events: False
    ) -> AsyncGenerator[list[Json], None]:
        """`stops` may end it after a step, unless it has called a tool."""
        writer = self._writer
        writer.begin()
        yield writer.take()
        async with aclosing(self._reply.events()) as steps:
            while (events := await self._next(steps)) is not None:
                for event in events:
                    writer.feed(event)
                if events and isinstance(events[-1], Finished):
                    break
                if stops(events) and not writer.has_calls:
                    self._reply.close()
                    writer.cut_short(self._reply.usage)
                    break
                yield writer.take()
            else:
                self._reply.close()
                writer.discard_rest(self._reply.usage)
        await self._save()
        writer.announce()
        yield writer.take()

    async def _next(self, steps: AsyncIterator[tuple[int, list[Event]]]) -> list[Event] | None:
        """None once it is interrupted."""
        try:
            async with asyncio.timeout(None) as self._waiting:
                return None if self._interrupted else (await anext(steps))[1]
        except TimeoutError:
            if not self._interrupted:
                raise
            return None
        finally:
            self._waiting = None

    async def _save(self) -> None:
        job, addition = self._job, self._job.addition
        if job.body.store:
            await self._store.create(self.response, job.inputs, job.owner, addition)
        elif addition:
            turn = [*addition.inputs, *self.response["output"]]
            await self._store.conversations.add(addition.conversation, turn, job.owner)
