"""The grammar of an answer, in a family that frames its text as well as its calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from tokenlane.processors.formats.grammar import (
    LAYOUT,
    Answer,
    Grammar,
    one_of,
    optional,
    sequence,
    text,
)
from tokenlane.processors.formats.tool_format import ToolFormat


@dataclass(frozen=True, kw_only=True)
class FramedAnswer(Answer):
    """The framing is allowed but not demanded, since the prompt may have written some of it."""

    tool_format: ToolFormat

    def grammar(self, excludes: Iterable[str] = ()) -> Grammar:
        opener, layout = self.tool_format.text_open, self.tool_format.layouts[0]
        opened = optional(text(opener)) if opener else None
        closed = sequence(*(optional(sequence(LAYOUT, x)) for x in self.tool_format.text_closers))
        calls = self.calls and sequence(opened, closed, LAYOUT, self.calls, closed)
        if self.must_call or self.content:
            content = self.content and sequence(opened, self.content, closed)
            return one_of(calls, None if self.must_call else content)
        free = Answer.grammar(self, excludes)
        # With no opener of their own, calls are whatever does not begin as text does.
        is_unopened = opener and not (layout.open + layout.call_open).strip()
        return one_of(calls, sequence(LAYOUT, opener, free)) if is_unopened else free


def framed(answer: Answer, tool_format: ToolFormat | None) -> Answer:
    if tool_format and tool_format.frames_text:
        return FramedAnswer(**vars(answer), tool_format=tool_format)
    return answer
