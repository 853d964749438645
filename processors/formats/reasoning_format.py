"""The description of a reasoning format, and the reading of output that is written in it."""

from dataclasses import dataclass
from typing import Protocol

from tokenlane.pipeline.request import ReasoningState
from tokenlane.processors.formats.grammar import (
    LAYOUT,
    Answer,
    Grammar,
    any_text,
    dispatch,
    one_of,
    regex,
    sequence,
)
from tokenlane.processors.formats.source import Reading, Source, TrailingSpace, all_but

_MENTION = regex(r"[.,;:)`'\"]| [a-z]")  # after a call's marker, when it is only spoken of
_AFTER_CLOSE = regex(r"\n{0,2}")


class ReasoningSink(Protocol):
    """Takes each part of the output as a reader tells them apart."""

    def reasoning(self, text: str) -> None: ...

    def framing(self, text: str) -> None:
        """Markers and layout: neither reasoning nor answer."""

    def answer(self, text: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """One block of reasoning before the answer."""

    name: str
    open: str
    close: str
    label: str = ""  # ordinary text after `open` that is framing all the same

    def framings(self) -> tuple[str, ...]:
        return (self.open, self.close)

    def history_markers(self) -> tuple[str, ...]:
        """Those that a past assistant turn may hold."""
        return self.framings()

    def is_used_by(self, template_text: str) -> bool:
        return self.close in template_text

    def state_after(self, prompt: str, continued: str | None) -> ReasoningState:
        """`continued` is the text of the last message, if the reply goes on with it."""
        if continued and continued.strip():
            return "open" if continued.rfind(self.open) > continued.rfind(self.close) else "closed"
        tail = prompt[-256:].rstrip()
        if tail.endswith((self.open, self.open + self.label)):
            return "open"
        return "closed" if tail.endswith(self.close) else "optional"

    def grammar(self, answer: Answer, state: ReasoningState, budget: int | None) -> Grammar:
        """Free reasoning, then the answer. A call begun in the reasoning is held to its grammar."""
        if budget is None:
            drafts = {mark: one_of(calls, _MENTION) for mark, calls in answer.triggers.items()}
            thoughts = dispatch(drafts, [self.close], loop=True)
        else:  # xgrammar counts tokens only in text that has no triggers.
            thoughts = any_text([self.close, *answer.triggers], max_tokens=budget)
        last_calls = [sequence(mark, calls) for mark, calls in answer.triggers.items()]
        ending = one_of(sequence(self.close, _AFTER_CLOSE, answer.grammar()), *last_calls)
        if state == "open":
            return sequence(thoughts, ending)
        opened = sequence(LAYOUT, self.open + self.label, thoughts, ending)
        return one_of(opened, answer.grammar(excludes=[self.open]))

    def read(self, source: Source, sink: ReasoningSink, state: ReasoningState) -> Reading[None]:
        """Returns once all that follows is answer."""
        start = source.hold()
        opening = yield from source.spaces()
        if (yield from source.accept(self.open)):  # Some repeat it after a prompt that has it.
            opening += self.open + (self.label if (yield from source.accept(self.label)) else "")
            opening += yield from source.spaces()
        elif state == "optional":
            source.rewind(start)
            return
        source.release()
        sink.framing(opening)

        space, ordinary = TrailingSpace(), all_but(self.close[0])

        def reasoning(text: str) -> None:
            if ready := space.feed(text):
                sink.reasoning(ready)

        while (yield from source.stream(ordinary, reasoning)):
            if (yield from source.accept(self.close)):
                sink.framing(space.take() + self.close)
                start = source.hold()
                layout = yield from source.spaces()
                source.rewind(start)
                # Spaces after the last newline are the indentation of the answer's first line.
                sink.framing(source.take(layout.rfind("\n") + 1 or len(layout)))
                return
            reasoning(source.take(1))
        sink.framing(space.take())
