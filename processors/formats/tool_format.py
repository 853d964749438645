"""The description of a tool format. Its parser, writer, grammar and detection follow from it."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenlane.pipeline.prompt import MarkedText, Span
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.arguments import dump, fixed
from tokenlane.processors.formats.bodies import Body
from tokenlane.processors.formats.framing import words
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
    parallel: bool = True  # False: the model's turn ends with its first call

    @cached_property
    def first_word(self) -> str:
        return (*words(self.open + self.call_open), "{")[0]

    def framings(self) -> tuple[str, ...]:
        own = (self.open, self.call_open, self.call_close, self.separator, self.close)
        return (*own, *self.body.framings())

    def grammar(self, tools: Tools, *, parallel: bool) -> Grammar:
        return sequence(self.open + self.call_open, self._after_opening(tools, parallel))

    def triggers(self, tools: Tools, *, parallel: bool) -> dict[str, Grammar]:
        """The texts that turn free text into calls, each with what must follow."""
        opening = self.open + self.call_open
        if self.bare:  # Only a tool's name tells such a call from an answer.
            # Each trigger spells out the calls that may follow it, which is quadratic in the tools.
            listed = parallel and bool(self.close) and len(tools) <= _MOST_LISTED_TOOLS
            rest = sequence(self._further_calls(tools, listed), self.call_close + self.close)
            return {
                trigger: sequence(body, rest)
                for name, schema in tools
                if schema is not None
                for head, body in [self.call_grammar(name, schema)]
                for trigger in self.body.unmarked_openings(opening, name, head)
            }
        # Where each call brings its own marker, the next one is triggered afresh.
        repeats = parallel and self.first_word not in self.separator + self.call_open
        remainder = opening.partition(self.first_word)[2]
        return {self.first_word: sequence(remainder, self._after_opening(tools, repeats))}

    def call_grammar(self, name: str, schema: Schema) -> tuple[str, Grammar]:
        """The fixed text with which a call of this tool begins, and the rest of its body."""
        return self.body.grammar(name, schema, (self.call_close, self.close))

    def cues(self, name: str) -> list[str]:
        """Each way in which the grammar lets a call of this tool begin, up to the name's end."""
        opening, head = self.open + self.call_open, self.call_grammar(name, {})[0]
        first = opening[
            max(opening.find(self.first_word), 0) :
        ]  # Free text may leave out the rest.
        later = self.call_close + self.separator + self.call_open
        unmarked = self.body.unmarked_openings(opening, name, head) if self.bare else []
        marked = [before + _through_name(head, name) for before in (first, later)]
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
        return sequence(self._any_body(tools), further, self.call_close + self.close)

    def _further_calls(self, tools: Tools, parallel: bool) -> Grammar | None:
        if not (parallel and self.parallel):
            return None
        between = self.call_close + self.separator + self.call_open
        return repeated(sequence(between, self._any_body(tools)))

    def write(self, calls: Sequence[ToolCall], first_index: int = 0) -> MarkedText:
        spans = [fixed(self.open)]
        for index, call in enumerate(calls, first_index):
            spans.append(fixed((self.separator if index > first_index else "") + self.call_open))
            for span in self.body.write(call):
                text = span.text.replace("{index}", str(index)) if span.trusted else span.text
                before, slot, after = text.partition("{id}") if span.trusted else (text, "", "")
                spans.append(Span(before, span.trusted))
                spans += (Span(call.id), fixed(after)) if slot else ()
            spans.append(fixed(self.call_close))
        return MarkedText((*spans, fixed(self.close)))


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

    def framings(self) -> tuple[str, ...]:
        return tuple(framing for layout in self.layouts for framing in layout.framings())

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"
