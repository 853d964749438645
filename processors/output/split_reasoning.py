"""Parts the model's reasoning from its answer."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.events import Event, FinishReason, Reasoning, Text
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import Options, OutputProcessor, OutputStage, OutputStream
from tokenlane.pipeline.request import InputRequest, ReasoningState
from tokenlane.processors.formats.descriptions import DESCRIBED
from tokenlane.processors.formats.detection import detect_reasoning_format, reasoning_format_of
from tokenlane.processors.formats.reasoning_format import ReasoningFormat
from tokenlane.processors.formats.source import Source


class FormatOptions(Options, frozen=True):
    format: str | dict[str, Any] = "auto"  # or `none`, or a format's name, or its description


class SplitReasoning(OutputProcessor):
    """Turns the text between the reasoning markers into `Reasoning` events."""

    stage = OutputStage.REASONING
    inline = True
    options_type = FormatOptions

    @classmethod
    def refine(cls, options: FormatOptions, model: ModelInfo) -> ModelInfo:
        if isinstance(options.format, dict):
            described = {**model.described_formats, "reasoning": options.format}
            model = replace(model, reasoning_format=DESCRIBED, described_formats=described)
        elif options.format == "auto":
            detected = detect_reasoning_format(model).format
            model = replace(model, reasoning_format=detected.name) if detected else model
        elif options.format != "none":
            model = replace(model, reasoning_format=options.format)
        if not (found := model.reasoning_format and reasoning_format_of(model)):
            return model
        if not all(found.framings()):
            raise ConfigError("a reasoning marker cannot be empty")
        return replace(model, markers=model.markers.union(found.framings()))

    def __init__(self, options: FormatOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._detected = options.format == "auto"
        self._format = reasoning_format_of(model) if model.reasoning_format else None

    def notes(self) -> list[str]:
        reason = detect_reasoning_format(self.model).reason if self._detected else "as configured"
        return [f"format {self.model.reasoning_format or 'none'}: {reason}"]

    def open(self, request: InputRequest) -> OutputStream | None:
        if self._format is None or request.reasoning == "closed":
            return None
        spaced = bool(request.constraint and request.constraint.spaced)
        return Splitting(self._format, request.reasoning, request.output.separate_reasoning, spaced)


class Splitting(OutputStream):
    """One reply's text, parted into reasoning and answer."""

    def __init__(
        self,
        reasoning: ReasoningFormat,
        state: ReasoningState,
        separate: bool,
        spaced: bool = False,
    ) -> None:
        self.spaced = spaced
        self._source = Source()
        self._reader = reasoning.read(self._source, self, state)
        self._separate = separate
        self._answering = False
        self._events: list[Event] = []

    def feed(self, event: Event) -> Iterable[Event]:
        if self._answering or not isinstance(event, Text):
            return (event,)
        self._source.push(event.text, event.tokens)
        return self._resume()

    def flush(self, reason: FinishReason) -> Iterable[Event]:
        self._source.end(cut=reason == "length")
        return () if self._answering else self._resume()

    def reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text, self._source.take_tokens()))

    def framing(self, text: str) -> None:
        shown, tokens = "" if self._separate else text, self._source.take_tokens(touched=False)
        if shown or tokens:
            self._events.append(Reasoning(shown, tokens))

    def answer(self, text: str) -> None:
        if (tokens := self._source.take_tokens()) or text:
            self._events.append(Text(text, tokens))

    def _resume(self) -> list[Event]:
        try:
            next(self._reader)
        except StopIteration:
            self._answering = True
            self.answer(self._source.take(sys.maxsize))
        events, self._events = self._events, []
        return events
