"""The description of a tool format. Its parser, writer, grammar and detection follow from it."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tokenlane.pipeline.prompt import MarkedText, Span
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.arguments import dump, fixed
from tokenlane.processors.formats.bodies import Body
from tokenlane.processors.formats.framing import SLOT, framing_grammar, words
from tokenlane.processors.formats.grammar import (
    Grammar,
    branches,
    one_of,
    one_of_texts,
    repeated,
    sequence,
)
from tokenlane.processors.formats.parameters import Schema

_MOST_LISTED_TOOLS = 12
_INNER_MARKER = re.compile(r"(?<=[\s>])[^\w\s{\"'][^\s{]{3}")

_NOT_YET = "\0"  # No reply gets to write it: after a cue, it waits for another grammar.

# Names, with simplified schemas. None: a call of it may go only as far as its name.
Tools = Sequence[tuple[str, Schema | None]]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """open, call_open BODY call_close, then separator and another call any number of times, close.

    Each is a framing (see framing.py).
    """

    body: Body
    open: str = ""
    call_open: str = ""
    call_close: str = ""
    separator: str = ""
    close: str = ""
    lead: str = ""  # between the text of a turn and its calls
    # With no marker of its own, a call is recognized only at the start of a line of the answer.
    bare: bool = False
    anywhere: bool = False  # A bare call may also begin within a line.
    needs_close: bool = False  # Only `call_close` shows that it is a call, so it cannot stream.
    parallel: bool = True  # False: the model's turn ends with its first call
    marker: str = ""  # the start of the opening that commits to a call; default: its first word

    @cached_property
    def first_word(self) -> str:
        return self.marker or (*words(self.open + self.call_open), "{")[0]

    @cached_property
    def _opening(self) -> str:
        return self.open + self.call_open + self.body.prelude

    @cached_property
    def _between(self) -> str:
        return self.call_close + self.separator + self.call_open + self.body.prelude

    @cached_property
    def _closing(self) -> Grammar:
        return framing_grammar(self.call_close + self.close)

    def first_characters(self, names: Iterable[str], *, first: bool = True) -> str:
        """With which the first call of a run may begin, or a later one."""
        before = (self.open if first else self.separator) + self.call_open
        return before.strip()[:1] or self.body.first_characters(names)

    def without_openers(self) -> list["Layout"]:
        """For calls that begin at one of the inner markers, or have only their closing one."""
        opening = self.open + self.call_open
        starts = [
            x.start() for x in _INNER_MARKER.finditer(opening) if opening[: x.start()].strip()
        ]
        shorter = [
            replace(
                self,
                open=self.open[start:],
                call_open=opening[max(start, len(self.open)) :],
                separator=self.separator + opening[len(self.open) : start],
                bare=True,
                marker="",
            )
            for start in starts
        ]
        if not (shorter or self.bare or self.open) and _INNER_MARKER.search(f" {self.call_close}"):
            inner = re.sub(r"^\S*[>\]]\s*", "", self.call_open)
            return [replace(self, call_open=inner, bare=True, needs_close=True, marker="")]
        return shorter

    def framings(self) -> tuple[str, ...]:
        own = (self.open, self.call_open, self.call_close, self.separator, self.close)
        return (*own, *self.body.framings())

    def grammar(self, tools: Tools, *, parallel: bool) -> Grammar:
        return sequence(framing_grammar(self._opening), self._after_opening(tools, parallel))

    def triggers(self, tools: Tools, *, parallel: bool) -> dict[str, Grammar]:
        """The texts that turn free text into calls, each with what must follow."""
        opening = self._opening
        if self.bare:  # Only a tool's name tells such a call from an answer.
            # Each trigger spells out the calls that may follow it, which is quadratic in the tools.
            listed = parallel and bool(self.close) and len(tools) <= _MOST_LISTED_TOOLS
            rest = sequence(self._further_calls(tools, listed), self._closing)
            return {
                trigger: sequence(body, rest)
                for name, schema in tools
                if schema is not None
                for head, body in [self.call_grammar(name, schema)]
                for trigger in self.body.unmarked_openings(_after_slots(opening), name, head)
            }
        # Where each call brings its own marker, the next one is triggered afresh.
        repeats = parallel and self.first_word not in self.separator + self.call_open
        remainder = opening.partition(self.first_word)[2]
        return {
            self.first_word: sequence(
                framing_grammar(remainder), self._after_opening(tools, repeats)
            )
        }

    def call_grammar(self, name: str, schema: Schema) -> tuple[str, Grammar]:
        """The fixed text with which a call of this tool begins, and the rest of its body."""
        return self.body.grammar(name, schema, (self.call_close, self.close))

    def cues(self, name: str) -> list[str]:
        """Each way in which the grammar lets a call of this tool begin, up to the name's end."""
        opening, head = self._opening, self.call_grammar(name, {})[0]
        # Free text may leave out what stands before the first word.
        first = _after_slots(opening[max(opening.find(self.first_word), 0) :])
        unmarked = (
            self.body.unmarked_openings(_after_slots(opening), name, head) if self.bare else []
        )
        marked = [x + _through_name(head, name) for x in (first, _after_slots(self._between))]
        return marked + [_through_name(trigger, name) for trigger in unmarked]

    def _any_body(self, tools: Tools) -> Grammar:
        whole = [self.call_grammar(name, schema) for name, schema in tools if schema is not None]
        named = [_through_name(self.call_grammar(n, {})[0], n) for n, s in tools if s is None]
        return one_of(
            branches(whole) if whole else None,
            sequence(one_of_texts(named), _NOT_YET) if named else None,
        )

    def _after_opening(self, tools: Tools, parallel: bool) -> Grammar:
        further = self._further_calls(tools, parallel)
        return sequence(self._any_body(tools), further, self._closing)

    def _further_calls(self, tools: Tools, parallel: bool) -> Grammar | None:
        if not (parallel and self.parallel):
            return None
        return repeated(sequence(framing_grammar(self._between), self._any_body(tools)))

    def write(self, calls: Sequence[ToolCall], first_index: int = 0) -> MarkedText:
        spans = [fixed(self.open)]
        for index, call in enumerate(calls, first_index):
            opening = fixed((self.separator if index > first_index else "") + self.call_open)
            for span in (opening, *self.body.write(call), fixed(self.call_close)):
                text = span.text.replace("{index}", str(index)) if span.trusted else span.text
                before, slot, after = text.partition("{id}") if span.trusted else (text, "", "")
                spans.append(Span(before, span.trusted))
                spans += (Span(call.id), fixed(after)) if slot else ()
        return MarkedText((*spans, fixed(self.close)))


def _after_slots(framing: str) -> str:
    return SLOT.split(framing)[-1]


def _through_name(head: str, name: str) -> str:
    """Tokenizers cut where a word ends, so no token of a call reaches across that place."""
    spelled = next((each for each in (dump(name)[:-1], name) if each in head), head)
    return head[: head.index(spelled) + len(spelled)]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A family's ways to write calls. All its layouts are read."""

    name: str
    layouts: tuple[Layout, ...]  # All are read. The first is the one that is written.
    # Text by which a template that renders no calls asks for this format.
    hints: tuple[str, ...] = ()
    stop_tokens: tuple[str, ...] = ()  # that end a turn of calls, beside the model's usual ones
    short_ids: bool = False  # Its templates demand nine letters or digits.
    history_id: str | None = None  # The model imitates past ids, so they must look like this.
    slips: tuple[Layout, ...] = ()  # that models make: they are read, but no grammar offers them
    # Some families also frame the text of a turn. The closers are dropped anywhere outside a call.
    text_open: str = ""
    text_closers: tuple[str, ...] = ()

    @cached_property
    def all_layouts(self) -> tuple[Layout, ...]:
        inner = (each for layout in self.layouts for each in layout.without_openers())
        return (*self.layouts, *self.slips, *inner)

    @property
    def frames_text(self) -> bool:
        return bool(self.text_open or self.text_closers)

    def framings(self) -> tuple[str, ...]:
        calls = (framing for layout in self.layouts for framing in layout.framings())
        return (*calls, *filter(None, (self.text_open, *self.text_closers)))

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"
