"""A choice that middleware makes: the server's side of it, and the calls that it makes back."""

import asyncio
import logging
import weakref
from array import array
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from tokenlane.pipeline.channel import Channel
from tokenlane.pipeline.collected import without_tokens
from tokenlane.pipeline.errors import PluginMistake, RequestError, ServerError
from tokenlane.pipeline.events import Event, Finished, Text, Token, Usage
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.reply import AnyChoice
from tokenlane.pipeline.request import Embedding, InputRequest
from tokenlane.pipeline.stack import Layer, Layers

if TYPE_CHECKING:
    from tokenlane.pipeline.served_model import ServedModel

logger = logging.getLogger(__name__)

_Take = Callable[[], Awaitable[list[Event]]]

_MOST_DEPTH = 8  # models whose middleware calls the next
_EVENTS_AT_ONCE = 64
_MOST_UNREAD, _PAUSE_SECONDS = 1024, 0.01


@dataclass(frozen=True)
class Place:
    """Where a choice stands among those of a reply, and among the calls that middleware makes."""

    index: int
    calls: "count[int]"  # is shared by all that are made for one choice
    starting: asyncio.Semaphore  # is shared by a reply's choices: each start takes a thread
    depth: int = 0


class MiddlewareChoice:
    """Runs the layers on their own loop. Its methods are the server's, but for those of `Calls`."""

    last_tokens: tuple[Token, ...] = ()

    def __init__(
        self, model: "ServedModel", layers: Layers, request: InputRequest, place: Place
    ) -> None:
        self.finished = False
        self._model, self._given, self._place = model, request, place
        self._calls: list[_Call] = []
        self._output = Channel()
        self._server = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._peeked: list[Event] = []
        self._closed = self._announces = False
        self.inline = model.middleware.inline
        submit = asyncio.create_task if self.inline else model.middleware.loop.submit
        self._running = submit(self._drive(layers))

    @property
    def request(self) -> InputRequest:
        """As this model has prepared it, if it has."""
        own = (call.choice for call in self._calls if call.own)
        return next((choice.request for choice in own if choice), self._given)

    @property
    def usage(self) -> Usage:
        return sum((call.usage for call in self._calls), Usage())

    def prompts(self) -> dict[Hashable, Usage]:
        usages = [call.usage for call in self._calls]
        return {(place, usage.prompt_tokens): usage for place, usage in enumerate(usages)}

    async def begun(self, *, or_submitted: bool = False) -> None:
        """Waits for the first event, or until a model has taken a call. Raises a failure so far."""
        self._announces = or_submitted
        self._peeked = await self._output.take()
        self._announces = False

    async def next(self) -> list[Event]:
        self._peeked = self._peeked or await self._output.take()
        await give_way()
        events = self._peeked
        events, self._peeked = events[:_EVENTS_AT_ONCE], events[_EVENTS_AT_ONCE:]
        if type(last := events[-1]) is Finished:
            self.finished = True
            self._end_calls()
            events[-1] = Finished(last.reason, self.usage, last.stop_string)
        if not (self._place.index or self._place.depth):
            self._model.observer.replied(list(without_tokens(events)))
        return events

    def close(self) -> None:
        """The generations end at once, even if the middleware is blocked."""
        self._end_calls()
        self._running.cancel()

    def open(self, model: str | None) -> "_Call":
        target = self._model if model is None else self._model.peer(model)
        if next(self._place.calls) >= (most := self._model.observer.most_generations):
            raise PluginMistake(f"it made over {most} calls for one choice (`limits.generations`)")
        if model is not None and self._place.depth == _MOST_DEPTH:
            raise PluginMistake(f"models call each other over {_MOST_DEPTH} deep, as in a circle")
        call = _Call(self, target, own=model is None)
        self._calls.append(call)
        return call

    def sign(self, request: InputRequest) -> None:
        self._model.apply_caller_settings(request)

    async def on_server(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Awaited on the middleware's loop. The work ends with that wait, or with the choice."""

        async def run() -> Any:
            task = asyncio.current_task()
            assert task is not None
            if self._closed:
                raise asyncio.CancelledError
            self._tasks.add(task)
            try:
                return await work()
            except RequestError:
                raise
            except Exception as error:  # The middleware is not to blame.
                logger.error("A generation failed", exc_info=error)
                raise ServerError(
                    "A generation failed. The server's log has the details."
                ) from None
            finally:
                self._tasks.discard(task)
                del task  # It keeps its exception, whose traceback keeps this frame.

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._server))

    async def start(self, call: "_Call", request: InputRequest) -> AnyChoice:
        place = self._place
        if call.own:
            choice: AnyChoice = await call.model.start_choice(request, place)
        else:
            choice = await call.model.start_stack(request, replace(place, depth=place.depth + 1))
        call.choice = choice
        if self._announces:
            self._announces = False
            self._output.put((Text(""),))
        return choice

    def _end_calls(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for call in self._calls:
            if call.choice:
                call.choice.close()
                call.choice.last_tokens = ()  # Or all choices' would be freed at once.

    async def _drive(self, layers: Layers) -> None:
        output = self._output
        try:
            async with aclosing(Layer(layers, self).events(self._given)) as events:
                async for event in events:
                    output.put((event,))
                    while len(output.unread) > _MOST_UNREAD:
                        await asyncio.sleep(_PAUSE_SECONDS)
        except RequestError as error:
            output.fail(error)
        finally:
            output.fail(ServerError("The middleware was cancelled before its reply ended."))


class _Call:
    """Is used on the middleware's loop, and does its work on the server's."""

    def __init__(self, owner: MiddlewareChoice, model: "ServedModel", *, own: bool) -> None:
        self.model, self.own = model, own
        self._owner: MiddlewareChoice = weakref.proxy(owner)  # Or they would form a cycle.
        self.choice: AnyChoice | None = None
        self._encoded = Usage()

    @property
    def usage(self) -> Usage:
        return self.choice.usage if self.choice else self._encoded

    async def events(
        self, request: InputRequest, ends: list[Finished]
    ) -> AsyncGenerator[Event, None]:
        if self.model.info.task != "generate":
            raise PluginMistake(f"`{self.model.name}` cannot generate; `generate.encode` runs it")
        relay = self._directly(request) if self._owner.inline else self._across(request)
        async with relay as take:
            while True:
                events = await take()
                last = events[-1] if events else None
                if type(last) is Finished:
                    ends.append(last)
                for event in events:
                    yield event
                if type(last) is Finished:
                    return

    @asynccontextmanager
    async def _directly(self, request: InputRequest) -> AsyncIterator[_Take]:
        with closing(await self._owner.start(self, request)) as choice:
            yield choice.next

    @asynccontextmanager
    async def _across(self, request: InputRequest) -> AsyncIterator[_Take]:
        channel = Channel()

        def fail(pump: asyncio.Task[None]) -> None:
            error = ServerError("The reply has ended.") if pump.cancelled() else pump.exception()
            if isinstance(error, Exception):
                channel.fail(error)

        pump = asyncio.create_task(self._owner.on_server(lambda: self._pump(request, channel)))
        pump.add_done_callback(fail)
        try:
            yield channel.take
        finally:
            pump.cancel()

    async def vectors(self, texts: Sequence[str]) -> list[list[float]]:
        if self.model.info.task == "generate":
            raise PluginMistake(f"`{self.model.name}` cannot encode; its task is to generate")
        requests = [InputRequest(payload=Embedding(prompt=text)) for text in texts]
        vectors = await self._owner.on_server(lambda: self.model.encode(requests))
        self._encoded = Usage(sum(len(request.token_ids or ()) for request in requests))
        return [array("f", vector).tolist() for vector in vectors]

    async def _pump(self, request: InputRequest, channel: Channel) -> None:
        with closing(await self._owner.start(self, request)) as choice:
            while not choice.finished:
                if events := await choice.next():
                    channel.put(events)
