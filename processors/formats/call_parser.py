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
from tokenlane.processors.formats.arguments import unread_member
from tokenlane.processors.formats.framing import accept, comes_next, read_framing, words
from tokenlane.processors.formats.source import Emit, Reading, Source, TrailingSpace, all_but
from tokenlane.processors.formats.tool_format import Layout, ToolFormat

_FENCES = ("```", "~~~")


class _Trial:
    """A `CallSink` that keeps nothing."""

    def __init__(self, tools: Mapping[str, Any]) -> None:
        self.tools = tools

    def start(self, name: str) -> None:
        pass

    def arguments(self, text: str) -> None:
        pass

    def unknown_tool(self) -> None:
        pass


class _Parser(ABC):
    """Its reader runs as far as it can on each piece of text."""

    def __init__(
        self, tool_format: ToolFormat, tools: Sequence[dict[str, Any]], *, tolerant: bool = True
    ) -> None:
        """`tolerant` also reads the slips that models make."""
        functions = sorted((tool["function"] for tool in tools), key=lambda f: -len(f["name"]))
        self.tools: Mapping[str, Any] = {f["name"]: f.get("parameters") for f in functions}
        self.calls = self.unparsed = 0
        self._format = tool_format
        self._source = Source()
        self._events: list[Event] = []
        self._call_events = self._events
        self._fragments: list[str] = []
        self._started = self._after_call = self._cut_off = self._unknown = False
        self._has_members = False
        self._layouts = (
            (tool_format.all_layouts if tolerant else tool_format.layouts) if tools else ()
        )
        self._firsts = [(x, x.first_characters(self.tools)) for x in self._layouts]
        self._broken: Layout | None = None  # a run that is still open, after a call that was none
        self._reader = self._read()

    def feed(self, text: str, tokens: tuple[Token, ...] = ()) -> list[Event]:
        self._source.push(text, tokens)
        return self._resume()

    def finish(self, *, cut: bool) -> list[Event]:
        self._source.end(cut=cut)
        return self._resume()

    def start(self, name: str) -> None:
        self._source.release()
        self._started, self._has_members = True, False
        self._call_events.append(ToolCallStart(self.calls, self._format.new_id(), name))

    def arguments(self, text: str) -> None:
        if text:
            self._fragments.append(text)
            self._has_members = self._has_members or '"' in text

    def unknown_tool(self) -> None:
        self._unknown = True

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

    def _read_calls(self, allowed: Callable[[Layout], bool]) -> Reading[bool]:
        """False, with nothing taken, if no call begins here."""
        source, broken = self._source, self._broken
        character = yield from source.peek()
        starts = [(x, True) for x, firsts in self._firsts if character in firsts and allowed(x)]
        if broken and character in broken.first_characters(self.tools, first=False):
            starts.append((broken, False))
        for layout, first in starts if character else ():
            if (yield from self._read_call(layout, first)) or self._cut_off:
                while (yield from self._read_call(layout, False)):
                    pass
                if (yield from accept(source, layout.close, or_end=True)) and layout.close:
                    self._broken = None
                return True
        return False

    def _read_call(self, layout: Layout, first: bool) -> Reading[bool]:
        source = self._source
        start, self._started, self._unknown = source.hold(), False, False
        source.ran_out = False
        if layout.needs_close and not (yield from self._call_follows(layout, first)):
            source.release()
            return False
        opened = yield from accept(source, layout.open if first else layout.separator)
        if (opened or not first) and (yield from read_framing(source, layout.call_open)):
            whole = yield from layout.body.read(source, self, (layout.call_close, layout.close))
            if self._started and not (whole or source.exhausted):
                yield from self._keep_unread(layout)
            self.unparsed += first and not (self._started or layout.bare or source.cut)
        # Of layouts that open alike, the first to fit is the one that goes on.
        is_known = self._broken and self._broken.first_word == layout.first_word
        if self._unknown and not is_known and (words(layout.open) or words(layout.separator)):
            self._broken = layout
        if not self._started:
            source.rewind(start)
            if source.exhausted:
                yield from self._drop_cut_call(layout, first)
            return False
        if source.exhausted:  # in the markup between two arguments
            source.skip_rest()
        self._flush_arguments()
        self._call_events.append(ToolCallEnd(self.calls))
        self.calls += 1
        if not (yield from accept(source, layout.call_close, or_end=True)):
            self._broken = layout if words(layout.open) else None
        return True

    def _call_follows(self, layout: Layout, first: bool) -> Reading[bool]:
        """A whole one. Takes and emits nothing."""
        source = self._source
        start, ran_out = source.hold(), source.ran_out
        yield from accept(source, layout.open if first else layout.separator)
        found = (
            (yield from read_framing(source, layout.call_open))
            and (
                yield from layout.body.read(
                    source, _Trial(self.tools), (layout.call_close, layout.close)
                )
            )
            and (yield from read_framing(source, layout.call_close))
        )
        source.rewind(start)
        source.ran_out = ran_out
        return found

    def _keep_unread(self, layout: Layout) -> Reading[None]:
        """Its arguments broke off and were closed. The rest goes into them, so that this shows."""
        if not "".join(self._fragments).endswith("}"):
            return
        source, rest = self._source, list[str]()
        self._fragments[-1] = self._fragments[-1][:-1]
        ends = [x for x in (layout.call_close, layout.close) if len(x.strip()) > 1]
        nexts = layout.first_characters(self.tools, first=False)
        while character := (yield from source.peek()):
            if not character.isspace() and (
                (yield from comes_next(source, *ends))
                or (character in nexts and (yield from self._call_follows(layout, False)))
            ):
                break
            rest.append(source.take(1))
        if unread := "".join(rest).strip():
            self.arguments(", " * self._has_members + unread_member(unread))
        self.arguments("}")

    def _drop_cut_call(self, layout: Layout, first: bool) -> Reading[None]:
        """The token limit came before its name was whole, and its markup is no answer."""
        source, follows_call = self._source, self._after_call or not first
        if follows_call or (not layout.bare and (yield from source.accept(layout.first_word))):
            source.skip_rest()
            self._cut_off = True

    def _stream(self, emit: Emit, stops: str) -> Reading[str]:
        """Up to the next character that may begin something other than text."""
        if self._broken:
            stops += self._broken.first_characters(self.tools, first=False)
        return self._source.stream(all_but(stops), emit)


class AnswerParser(_Parser):
    """Calls stream as they are written. Whatever is no call is text."""

    def _read(self) -> Reading[None]:
        source, closers = self._source, self._format.text_closers
        has_bare = any(layout.bare for layout in self._layouts)
        stops = "".join([*(x for _, x in self._firsts), *(x[0] for x in closers), "`~" * has_bare])
        self._space, self._line_start = TrailingSpace(), True
        self._has_text, fenced = False, False

        def allowed(layout: Layout) -> bool:
            return not layout.bare or (not fenced and (layout.anywhere or self._line_start))

        if self._format.text_open:
            yield from source.attempt(self._read_text_open())
        while (yield from self._stream(self._text, stops)):
            if (yield from self._read_calls(allowed)):
                self._space.take()
                source.take_tokens(touched=False)
                self._line_start = self._after_call = True
            elif (yield from source.accept_any(closers)):
                self._space.take()
                source.take_tokens(touched=False)
                self._line_start, self._after_call, fenced = True, True, False
            elif (
                has_bare and self._line_start and (fence := (yield from source.accept_any(_FENCES)))
            ):
                fenced = not fenced
                self._text(fence)
            else:
                self._text(source.take(1))
        rest, tokens = "" if self._after_call else self._space.take(), source.take_tokens()
        if rest or (tokens and not self._after_call):
            self._events.append(Text(rest, tokens))

    def _read_text_open(self) -> Reading[bool]:
        yield from self._source.spaces()
        return (yield from self._source.accept(self._format.text_open))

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
        stops = "".join(firsts for layout, firsts in self._firsts if not layout.bare)
        drafts = self._call_events = []

        def reasoning(text: str) -> None:
            if ready := space.feed(text):
                self._events.append(Reasoning(ready, source.take_tokens()))

        while (yield from source.stream(all_but(stops), reasoning)):
            start = source.hold()
            while (yield from self._read_calls(lambda layout: not layout.bare)):
                yield from source.spaces()
            if drafts and not (yield from source.peek()) and not source.cut:
                self._events += drafts
                return
            drafts.clear()
            self._broken = None
            length, self.calls = source.offset - start, 0
            source.rewind(start)
            reasoning(source.take(length or 1))
        if (rest := space.take(), tokens := source.take_tokens()) != ("", ()):
            self._events.append(Reasoning(rest, tokens))
