"""A model's middleware: built once, then nested around each choice on a loop of its own."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Protocol

from msgspec.structs import replace

from tokenlane.pipeline import registry
from tokenlane.pipeline.chain import StepSpec
from tokenlane.pipeline.errors import ConfigError, PluginMistake
from tokenlane.pipeline.events import (
    Event,
    Finished,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from tokenlane.pipeline.hooks import started
from tokenlane.pipeline.middleware import Middleware
from tokenlane.pipeline.mistakes import blame, check_event, fault_in
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.plugin_loop import PluginLoop
from tokenlane.pipeline.plugin_stream import is_async
from tokenlane.pipeline.processor import ChainKind
from tokenlane.pipeline.request import InputRequest

Layers = Sequence[tuple[str, Middleware]]


class MiddlewareStack:
    """The first is outermost. One that blocks holds up only this model's requests."""

    def __init__(self, specs: Sequence[StepSpec], model: ModelInfo) -> None:
        self.loop = PluginLoop()
        self.steps: list[tuple[str, Middleware]] = []
        for step, options in specs:
            name = registry.name_of(step)
            kind = registry.find(registry.MIDDLEWARE, step, Middleware)
            if inspect.iscoroutinefunction(kind.run):
                raise ConfigError(f"`{name}`: its `run` must `yield` events, not return them")
            self.steps.append((name, registry.build(name, kind, options, model)))
        self.inline = all(
            x.inline and not (is_async(x.start) or is_async(x.stop)) for _, x in self.steps
        )

    def bind(self, models: Mapping[str, ModelInfo]) -> None:
        for name, middleware in self.steps:
            with registry.blaming(f"`{name}`"):
                middleware.bind(models)

    def layers_for(self, kind: ChainKind) -> Layers:
        return [step for step in self.steps if kind in step[1].chains]

    @contextmanager
    def started(self) -> Iterator[None]:
        with closing(self.loop), started(self.steps, self.loop.wait_for):
            yield


class Call(Protocol):
    """One use of a model."""

    @property
    def usage(self) -> Usage: ...

    def events(self, request: InputRequest, ends: list[Finished]) -> AsyncGenerator[Event, None]:
        """Its `Finished` is also added to `ends`."""

    async def vectors(self, texts: Sequence[str]) -> list[list[float]]: ...


class Calls(Protocol):
    """The way from the middleware's loop to the models."""

    def open(self, model: str | None) -> Call:
        """With no name, it is the model's own, past all its middleware."""

    def sign(self, request: InputRequest) -> None:
        """Makes it the caller's, as one that a middleware has built is not."""


class _Over(BaseException):
    """Ends a `run` that would generate after its reply has finished."""


class Layer:
    """One run of the first of some middleware. It is also the `Generate` that this one is given."""

    def __init__(self, layers: Layers, calls: Calls, outer: "Layer | None" = None) -> None:
        (self._name, self._middleware), *self._later = layers
        self._calls, self._outer = calls, outer
        self._made: list[Call] = []
        self._used: list[InputRequest] = []
        self._opened: list[AsyncGenerator[object, Any]] = []
        self._received: list[Finished] = []
        self._over = False  # It has yielded a `Finished` of its own.

    def __call__(
        self, request: InputRequest, *, model: str | None = None
    ) -> AsyncGenerator[Event, None]:
        if self._over:
            raise _Over
        if not isinstance(request, InputRequest):
            raise PluginMistake(
                f"`generate` takes an `InputRequest`, not a `{type(request).__name__}`"
            )
        if request.timings or any(request is each for each in self._used):
            raise PluginMistake(
                "`generate` uses a request up; make each `request.copy()` beforehand"
            )
        if fault := fault_in(request):
            raise PluginMistake(fault)
        self._used.append(request)
        self._calls.sign(request)
        if model is None and self._later:
            events = Layer(self._later, self._calls, self).events(request)
        else:
            events = self._charged(self._calls.open(model)).events(request, self._received)
        self._opened.append(events)
        return events

    async def encode(self, texts: Sequence[str], *, model: str) -> list[list[float]]:
        if isinstance(texts, str):
            raise PluginMistake("`encode` takes a list of texts")
        return await self._charged(self._calls.open(model)).vectors(texts)

    async def events(self, request: InputRequest) -> AsyncGenerator[Event, None]:
        """What it yields, with the calls counted from 0, and one `Finished` at the end."""
        end, calls = Finished("stop"), _CallNumbers()
        try:
            try:
                given = self._middleware.run(request, self)
                if not isinstance(given, AsyncIterable):
                    raise PluginMistake("its `run` must be an `async def` that yields events")
                if inspect.isasyncgen(given):
                    self._opened.append(given)
                async for event in given:
                    if self._over:
                        break
                    if type(event) is not Text or type(event.text) is not str:
                        check_event(event)
                        if isinstance(event, Finished):
                            # One that is only passed on may be followed by more.
                            end, self._over = event, not any(event is x for x in self._received)
                            continue
                        event = calls.renumbered(event)
                    yield event
            except _Over:
                pass
            finally:
                for each in reversed(self._opened):
                    if not getattr(each, "ag_running", False):  # in a task of its own
                        await each.aclose()
        except (Exception, SystemExit) as error:
            raise blame(self._name, error, "middleware") from error
        reason = end.reason
        if reason in ("stop", "tool_calls"):
            reason = "tool_calls" if calls.count else "stop"
        end = Finished(reason, sum((call.usage for call in self._made), Usage()), end.stop_string)
        if self._outer:
            self._outer._received.append(end)
        yield end

    def _charged(self, call: Call) -> Call:
        self._made.append(call)
        return self._outer._charged(call) if self._outer else call


class _CallNumbers:
    """A middleware may drop calls, or join those of several generations."""

    def __init__(self) -> None:
        self.count = 0
        self._open: int | None = None

    def renumbered(self, event: Event) -> Event:
        if isinstance(event, ToolCallStart):
            self.count, self._open = self.count + 1, event.index
        elif not isinstance(event, ToolCallArguments | ToolCallEnd):
            return event
        elif event.index != self._open:
            raise PluginMistake(f"its `{type(event).__name__}` does not follow that call's start")
        return replace(event, index=self.count - 1)
