"""Chains of output processors: checked when built, then opened for each choice."""

import inspect
import time
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, Protocol

from tokenlane.pipeline import registry
from tokenlane.pipeline.chain import StepSpec, check_stages
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Event, Finished, FinishReason, Usage
from tokenlane.pipeline.mistakes import blame, is_built_in
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.plugin_loop import wait_for
from tokenlane.pipeline.plugin_stream import PluginStream, is_async
from tokenlane.pipeline.processor import (
    Ending,
    OutputProcessor,
    OutputStage,
    OutputStream,
)
from tokenlane.pipeline.request import InputRequest, Timing


class Stream(Protocol):
    """An `OutputStream` whose methods are not `async`."""

    @property
    def unparsed(self) -> int: ...

    def feed(self, event: Event) -> Iterable[Event]: ...

    def flush(self, reason: FinishReason) -> Iterable[Event]: ...


class OutputChain:
    """Output processors in the order of their stages. It is opened once for each choice."""

    def __init__(self, specs: Sequence[StepSpec], model: ModelInfo) -> None:
        found = [
            (
                registry.name_of(step),
                registry.find(registry.PROCESSORS, step, OutputProcessor),
                options,
            )
            for step, options in specs
        ]
        for name, processor, options in found:
            with registry.blaming(f"`{name}`"):
                model = processor.refine(registry.read_options(processor, options), model)
        self.model = model  # The input chains are built on this, to agree about the formats.
        self.steps: list[tuple[str, OutputProcessor]] = [
            (name, registry.build(name, processor, options, model))
            for name, processor, options in found
        ]
        check_stages(
            [(name, processor.stage) for name, processor in self.steps],
            required={OutputStage.DETOKENIZE: "detokenize"},
        )
        self.inline = all(x.inline and not is_async(x.open) for _, x in self.steps)
        self._honoured = {field for _, processor in self.steps for field in processor.honours}

    def open(self, request: InputRequest) -> "OpenChain":
        for field, wanted in (("stop", request.output.stop), ("tools", request.output.tools)):
            if wanted and field not in self._honoured:
                raise RequestError(
                    f"`{field}` cannot be honoured: no processor in this model's output chain "
                    "handles it.",
                    param=field,
                    code="unsupported_parameter",
                )
        streams: list[tuple[str, Stream]] = []
        for name, processor in self.steps:
            try:
                stream: Any = processor.open(request)
                stream = wait_for(stream) if inspect.isawaitable(stream) else stream
                if stream is not None:
                    ours = isinstance(stream, OutputStream) and is_built_in(stream)
                    streams.append((name, stream if ours else PluginStream(stream)))
            except (Exception, SystemExit) as error:
                OpenChain(streams).ended("error", Usage())
                raise blame(name, error) from error
        return OpenChain(streams, inline=self.inline)


class OpenChain:
    """An output chain at work on one reply."""

    def __init__(self, streams: Sequence[tuple[str, Stream]], *, inline: bool = True) -> None:
        plugins = [(name, x) for name, x in streams if isinstance(x, PluginStream)]
        self.inline = inline and not any(stream.waits for _, stream in plugins)
        self.listeners = [(name, stream) for name, stream in plugins if stream.listens]
        self._streams = streams
        self._opened, self._seconds = time.time(), [0.0] * len(streams)

    @property
    def unparsed(self) -> int:
        return sum(stream.unparsed for _, stream in self._streams)

    def timings(self) -> list[Timing]:
        """Each processor's time over the whole reply."""
        pairs = zip(self._streams, self._seconds, strict=True)
        return [Timing(name, self._opened, seconds) for (name, _), seconds in pairs]

    def feed(self, event: Event) -> list[Event]:
        """What comes out for this event. Nothing follows a `Finished`."""
        if isinstance(event, Finished):
            return self._finish(event, 0, [])
        # Written flat, since it runs for every token.
        events: list[Event] = [event]
        seconds, before = self._seconds, perf_counter()
        for index, (name, stream) in enumerate(self._streams):
            given, events = events, []
            try:
                for each in given:
                    for result in stream.feed(each):
                        if type(result) is Finished:
                            return self._finish(result, index + 1, events)
                        events.append(result)
            except (Exception, SystemExit) as error:
                raise blame(name, error) from error
            seconds[index] += (now := perf_counter()) - before
            before = now
        return events

    def ended(self, reason: Ending, usage: Usage) -> None:
        """The reply is over by now, so a listener's failure is only logged."""
        for name, stream in self.listeners:
            try:
                stream.ended(reason, usage)
            except (Exception, SystemExit) as error:
                blame(name, error)

    def _finish(self, end: Finished, start: int, events: list[Event]) -> list[Event]:
        """Takes the last events through the streams from `start` on, and flushes each."""
        for index, (name, stream) in list(enumerate(self._streams))[start:]:
            given, events, before = events, [], perf_counter()
            try:
                for result in _last_results(stream, given, end.reason):
                    if type(result) is Finished:
                        end = result
                        break
                    events.append(result)
            except (Exception, SystemExit) as error:
                raise blame(name, error) from error
            self._seconds[index] += perf_counter() - before
        return [*events, end]


def _last_results(stream: Stream, events: list[Event], reason: FinishReason) -> Iterator[Event]:
    for event in events:
        yield from stream.feed(event)
    yield from stream.flush(reason)
