"""Finds tool calls in a stream of text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenlane.pipeline.events import (
    Event,
    Reasoning,
    Text,
    Token,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from tokenlane.processors.formats.framing import accept, read_framing
from tokenlane.processors.formats.source import Reading, Source, TrailingSpace, all_but
from tokenlane.processors.formats.tool_format import Layout, ToolFormat

_FENCE = "```"


class _Parser(ABC):
    """Its reader runs as far as it can on each piece of text."""

    def __init__(self, tool_format: ToolFormat, tools: Sequence[dict[str, Any]]) -> None:
        functions = sorted((tool["function"] for tool in tools), key=lambda f: -len(f["name"]))
        self.tools: Mapping[str, Any] = {f["name"]: f.get("parameters") for f in functions}
        self.calls = self.unparsed = 0
        self._format = tool_format
        self._source = Source()
        self._events: list[Event] = []
        self._call_events = self._events
        self._fragments: list[str] = []
        self._started = self._after_call = self._cut_off = False
        self._reader = self._read()

    def feed(self, text: str, tokens: tuple[Token, ...] = ()) -> list[Event]:
        self._source.push(text, tokens)
        return self._resume()

    def finish(self, *, cut: bool) -> list[Event]:
        self._source.end(cut=cut)
        return self._resume()

    def start(self, name: str) -> None:
        self._source.release()
        self._started = True
        self._call_events.append(ToolCallStart(self.calls, self._format.new_id(), name))

    def arguments(self, text: str) -> None:
        if text:
            self._fragments.append(text)

    @abstractmethod
    def _read(self) -> Reading[None]: ...

    def _resume(self) -> list[Event]:
        next(self._reader, None)
        if self._fragments:
            self._flush_arguments()
        events = self._events.copy()
        self._events.clear()
        return events

    def _flush_arguments(self) -> None:
        if self._fragments:
            self._call_events.append(ToolCallArguments(self.calls, "".join(self._fragments)))
            self._fragments.clear()

    def _read_calls(self, layouts: Sequence[Layout]) -> Reading[bool]:
        """False, with nothing taken, if no call begins here."""
        source = self._source
        character = yield from source.peek()
        for layout in layouts:
            if layout.first_word[0] != character:
                continue
            if (yield from self._read_call(layout, True)) or self._cut_off:
                while (yield from self._read_call(layout, False)):
                    pass
                yield from accept(source, layout.close, or_end=True)
                return True
        return False

    def _read_call(self, layout: Layout, first: bool) -> Reading[bool]:
        source = self._source
        start, self._started = source.hold(), False
        source.ran_out = False
        if not first:
            yield from accept(source, layout.separator)
        if (yield from read_framing(source, (layout.open if first else "") + layout.call_open)):
            yield from layout.body.read(source, self, (layout.call_close, layout.close))
            self.unparsed += first and not (self._started or layout.bare or source.cut)
        if not self._started:
            source.rewind(start)
            if source.cut and source.ran_out:
                yield from self._drop_cut_call(layout, first)
            return False
        if source.cut and source.ran_out:  # in the markup between two arguments
            source.skip_rest()
        self._flush_arguments()
        self._call_events.append(ToolCallEnd(self.calls))
        self.calls += 1
        yield from accept(source, layout.call_close, or_end=True)
        return True

    def _drop_cut_call(self, layout: Layout, first: bool) -> Reading[None]:
        """The token limit came before its name was whole, and its markup is no answer."""
        source, follows_call = self._source, self._after_call or not first
        if follows_call or (not layout.bare and (yield from source.accept(layout.first_word))):
            source.skip_rest()
            self._cut_off = True

    def _until_opener(self, extra: str = "") -> Callable[[Callable[[str], None]], Reading[str]]:
        ordinary = all_but("".join(x.first_word[0] for x in self._format.layouts) + extra)
        return lambda emit: self._source.stream(ordinary, emit)


class AnswerParser(_Parser):
    """Calls stream as they are written. Whatever is no call is text."""

    def _read(self) -> Reading[None]:
        source, layouts = self._source, self._format.layouts
        marked = [layout for layout in layouts if not layout.bare]
        stream = self._until_opener("`" if len(marked) < len(layouts) else "")
        self._space, self._line_start = TrailingSpace(), True
        self._has_text, fenced = False, False
        while (yield from stream(self._text)):
            if (
                self._line_start
                and len(marked) < len(layouts)
                and (yield from source.accept(_FENCE))
            ):
                fenced = not fenced
                self._text(_FENCE)
            elif (
                yield from self._read_calls(layouts if self._line_start and not fenced else marked)
            ):
                self._space.take()
                source.take_tokens(touched=False)
                self._line_start = self._after_call = True
            else:
                self._text(source.take(1))
        rest, tokens = "" if self._after_call else self._space.take(), source.take_tokens()
        if rest or (tokens and not self._after_call):
            self._events.append(Text(rest, tokens))

    def _text(self, text: str) -> None:
        _, newline, last_line = text.rpartition("\n")
        self._line_start = (self._line_start or bool(newline)) and not last_line.strip()
        if not (ready := self._space.feed(text)):
            return
        if self._after_call:  # The whitespace around calls is layout.
            ready = ("\n" if self._has_text else "") + ready.lstrip()
        self._after_call, self._has_text = False, True
        self._events.append(Text(ready, self._source.take_tokens()))


class ReasoningParser(_Parser):
    """A call inside reasoning is a draft, unless the reply ends with it."""

    def _read(self) -> Reading[None]:
        source, space = self._source, TrailingSpace()
        marked = [layout for layout in self._format.layouts if not layout.bare]
        stream = self._until_opener()
        drafts = self._call_events = []

        def reasoning(text: str) -> None:
            if ready := space.feed(text):
                self._events.append(Reasoning(ready, source.take_tokens()))

        while (yield from stream(reasoning)):
            start = source.hold()
            while (yield from self._read_calls(marked)):
                yield from source.spaces()
            if drafts and not (yield from source.peek()) and not source.cut:
                self._events += drafts
                return
            drafts.clear()
            length, self.calls = source.offset - start, 0
            source.rewind(start)
            reasoning(source.take(length or 1))
        if (rest := space.take(), tokens := source.take_tokens()) != ("", ()):
            self._events.append(Reasoning(rest, tokens))
