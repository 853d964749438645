"""Chains of processors: checked when built, then run for each request."""

import inspect
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from enum import IntEnum
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple, TypeGuard, get_args

from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import ConfigError, RequestError, ServerError
from tokenlane.pipeline.events import Event, Finished, FinishReason
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.plugin_loop import wait_for
from tokenlane.pipeline.processor import (
    ChainKind,
    InputProcessor,
    InputStage,
    OutputProcessor,
    OutputStage,
    OutputStream,
)
from tokenlane.pipeline.request import InputRequest, Timing

logger = logging.getLogger(__name__)

_USUAL = frozenset(get_args(Event)) - {Finished}


class StepSpec(NamedTuple):
    step: str | type
    options: Mapping[str, Any]


class InputChain:
    """Input processors in the order of their stages. Any other order is a `ConfigError`."""

    def __init__(self, kind: ChainKind, specs: Sequence[StepSpec], model: ModelInfo) -> None:
        self.steps: list[tuple[str, InputProcessor]] = []
        # The executor's, which alone knows how many tokens an image becomes.
        self.prompt_length: Callable[[Sequence[int], Sequence[Image]], int] | None = None
        for step, options in specs:
            name, processor = (
                registry.name_of(step),
                registry.find(registry.PROCESSORS, step, InputProcessor),
            )
            if kind not in processor.chains:
                raise ConfigError(f"`{name}` cannot be used in a {kind} chain")
            self.steps.append((name, registry.build(name, processor, options, model)))
            self.steps[-1][1].count_tokens = partial(self._count_tokens, len(self.steps))
        renderer = "chat_template" if kind == "chat" else "raw_prompt"
        _check_stages(
            [(name, processor.stage) for name, processor in self.steps],
            required={InputStage.RENDER: renderer, InputStage.TOKENIZE: "tokenize"},
        )

    def run(self, request: InputRequest, start: int = 0) -> None:
        for name, processor in self.steps[start:]:
            run_processor(name, processor, request)

    def _count_tokens(self, start: int, request: InputRequest) -> int:
        self.run(trial := deepcopy(request), start)
        ids, measure = trial.token_ids or (), self.prompt_length
        return measure(ids, trial.images) if measure and trial.images else len(ids)


def run_processor(name: str, processor: InputProcessor, request: InputRequest) -> None:
    started = time.time()
    try:
        if inspect.isawaitable(pending := processor.process(request)):
            wait_for(pending)
    except RecursionError:
        raise RequestError("The request is nested too deeply.") from None
    except (Exception, SystemExit) as error:
        raise _blame(name, error) from error
    request.timings.append(Timing(name, started, max(time.time() - started, 0)))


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
        _check_stages(
            [(name, processor.stage) for name, processor in self.steps],
            required={OutputStage.DETOKENIZE: "detokenize"},
        )
        self.inline = all(processor.inline for _, processor in self.steps)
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
        streams = []
        for name, processor in self.steps:
            try:
                if (stream := processor.open(request)) is not None:
                    streams.append((name, stream))
            except (Exception, SystemExit) as error:
                raise _blame(name, error) from error
        return OpenChain(streams, inline=self.inline)


class OpenChain:
    """An output chain at work on one reply."""

    def __init__(self, streams: Sequence[tuple[str, OutputStream]], *, inline: bool = True) -> None:
        self.inline = inline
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
                        if type(result) not in _USUAL and _is_end(result):
                            return self._finish(result, index + 1, events)
                        events.append(result)
            except (Exception, SystemExit) as error:
                raise _blame(name, error) from error
            seconds[index] += (now := perf_counter()) - before
            before = now
        return events

    def _finish(self, end: Finished, start: int, events: list[Event]) -> list[Event]:
        """Takes the last events through the streams from `start` on, and flushes each."""
        for index, (name, stream) in list(enumerate(self._streams))[start:]:
            given, events, before = events, [], perf_counter()
            try:
                for result in _last_results(stream, given, end.reason):
                    if _is_end(result):
                        end = result
                        break
                    events.append(result)
            except (Exception, SystemExit) as error:
                raise _blame(name, error) from error
            self._seconds[index] += perf_counter() - before
        return [*events, end]


def _last_results(
    stream: OutputStream, events: list[Event], reason: FinishReason
) -> Iterator[Event]:
    for event in events:
        yield from stream.feed(event)
    yield from stream.flush(reason)


def _is_end(result: object) -> TypeGuard[Finished]:
    if not isinstance(result, Event):
        raise TypeError(f"{type(result).__name__} is no event")
    return isinstance(result, Finished)


def _blame(name: str, error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("The processor `%s` failed", name, exc_info=error)
    return ServerError(f"The processor `{name}` failed: {type(error).__name__}.")


def _check_stages(steps: Sequence[tuple[str, IntEnum]], required: Mapping[IntEnum, str]) -> None:
    for (before, early), (after, late) in pairwise(steps):
        if late < early:
            order = " → ".join(stage.name.lower() for stage in type(late))
            raise ConfigError(f"`{after}` must come before `{before}`: the stages run {order}")
    for stage, example in required.items():
        count = sum(found is stage for _, found in steps)
        if count != 1:
            raise ConfigError(
                f"the chain needs one {stage.name.lower()} step, such as `{example}`, "
                f"but has {count}"
            )
