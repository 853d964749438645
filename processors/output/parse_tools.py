"""Turns the tool calls in a model's text into events."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Event, Finished, FinishReason, Reasoning, Text, ToolCallEnd
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import OutputProcessor, OutputStage, OutputStream
from tokenlane.pipeline.request import Chat, InputRequest
from tokenlane.processors.formats.call_parser import AnswerParser, ReasoningParser
from tokenlane.processors.formats.derivation.readback import check_description
from tokenlane.processors.formats.descriptions import DESCRIBED
from tokenlane.processors.formats.detection import detect_tool_format, tool_format_of
from tokenlane.processors.formats.tool_format import ToolFormat
from tokenlane.processors.output.split_reasoning import FormatOptions


class ParseTools(OutputProcessor):
    """Streams each call's name and arguments. Text that is no call stays text."""

    stage = OutputStage.TOOLS
    inline = True
    honours = ("tools",)
    options_type = FormatOptions

    @classmethod
    def refine(cls, options: FormatOptions, model: ModelInfo) -> ModelInfo:
        if isinstance(options.format, dict):
            described = {**model.described_formats, "tools": options.format}
            model = replace(model, tool_format=DESCRIBED, described_formats=described)
            check_description(tool_format_of(model))
        elif options.format == "auto":
            detected = detect_tool_format(model).format
            model = replace(model, tool_format=detected.name) if detected else model
        elif options.format != "none":
            model = replace(model, tool_format=options.format)
        if not model.tool_format:
            return model
        found = tool_format_of(model)
        stops = map(model.tokenizer.token_to_id, found.stop_tokens)
        return replace(
            model,
            markers=model.markers.union(found.framings()),
            end_token_ids=model.end_token_ids.union(i for i in stops if i is not None),
        )

    def __init__(self, options: FormatOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._detected = options.format == "auto"
        self._format = tool_format_of(model) if model.tool_format else None

    @property
    def fault(self) -> str | None:
        """Why requests with tools are refused, if the operator did not ask for that."""
        if self._format or not (self._detected and self.model.chat_templates):
            return None
        return (
            f"Requests with tools get a 400: {detect_tool_format(self.model).reason}. Name or "
            "describe a format with the `format` option of `parse_tools`."
        )

    def notes(self) -> list[str]:
        reason = detect_tool_format(self.model).reason if self._detected else "as configured"
        return [f"format {self.model.tool_format or 'none'}: {reason}"]

    def open(self, request: InputRequest) -> OutputStream | None:
        output = request.output
        framed = self._format and self._format.frames_text and isinstance(request.payload, Chat)
        if self._format and (output.tools or framed):
            return Parsing(self._format, output.tools, parallel=output.parallel_tool_calls)
        if output.tools and self._detected:
            raise RequestError(
                "This model cannot be given tools, since no format reads its calls. The operator "
                "can name or describe one with the `format` option of `parse_tools`.",
                param="tools",
            )
        return None


class Parsing(OutputStream):
    """One reply's text, parted into content and calls."""

    def __init__(
        self, tool_format: ToolFormat, tools: Sequence[dict[str, Any]], *, parallel: bool = True
    ) -> None:
        self._answer = AnswerParser(tool_format, tools)
        self._reasoning: ReasoningParser | None = ReasoningParser(tool_format, tools)
        self._parallel = parallel

    def feed(self, event: Event) -> Iterable[Event]:
        if isinstance(event, Reasoning) and self._reasoning:
            return self._reasoning.feed(event.text, event.tokens)
        if not isinstance(event, Text):
            return (event,)
        if self._parallel and not self._reasoning:
            return self._answer.feed(event.text, event.tokens)
        events: list[Event] = []
        if self._reasoning and event.text.strip():  # An answer shows that its calls were drafts.
            events, self._reasoning = self._reasoning.finish(cut=True), None
        return self._limit(events + self._answer.feed(event.text, event.tokens))

    def flush(self, reason: FinishReason) -> Iterable[Event]:
        cut = reason == "length"
        events = self._reasoning.finish(cut=cut) if self._reasoning else []
        events += self._answer.finish(cut=cut)
        self.unparsed = self._answer.unparsed
        return self._limit(events, reason)

    def _limit(self, events: list[Event], reason: FinishReason = "stop") -> list[Event]:
        if self._parallel or ToolCallEnd(0) not in events:
            return events
        return [*events[: events.index(ToolCallEnd(0)) + 1], Finished(reason)]
