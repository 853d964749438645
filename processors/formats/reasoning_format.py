"""The description of a reasoning format, and the reading of output that is written in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from tokenlane.pipeline.request import ReasoningState
from tokenlane.processors.formats.framing import words
from tokenlane.processors.formats.grammar import (
    LAYOUT,
    Answer,
    Grammar,
    any_text,
    dispatch,
    one_of,
    regex,
    sequence,
    text,
)
from tokenlane.processors.formats.source import Reading, Source, TrailingSpace, all_but

_MENTION = regex(r"[.,;:)`'\"]| [a-z]")  # after a call's marker, when it is only spoken of
_AFTER_CLOSE = regex(r"\n{0,2}")
_BEFORE_SPACED = "\n\n"  # Only a fixed layout can be told from an answer's own whitespace.


class ReasoningSink(Protocol):
    """Takes each part of the output as a reader tells them apart."""

    spaced: bool  # as in the `Answer` that the output is held to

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
    others: tuple[tuple[str, str], ...] = ()  # further pairs of markers, as for each effort
    hints: tuple[str, ...] = ()  # text by which a template that never shows the markers is known
    answer_close: str = ""  # what a model writes after its answer, if its template does not show it

    @cached_property
    def _opens(self) -> tuple[str, ...]:
        return (self.open, *(pair[0] for pair in self.others))

    @cached_property
    def _closes(self) -> tuple[str, ...]:
        return (self.close, *(pair[1] for pair in self.others))

    def framings(self) -> tuple[str, ...]:
        return (*self._opens, *self._closes)

    def history_markers(self) -> tuple[str, ...]:
        """Those that a past assistant turn may hold."""
        return self.framings()

    def is_used_by(self, template_text: str) -> bool:
        return any(text in template_text for text in (self.open, self.close, *self.hints))

    def length_in(self, turn: str, *, opened: bool) -> int:
        """Of the reasoning that begins a past turn. `opened`: the prompt may hold its opener."""
        before, closer, after = turn.partition(self.close)
        if before.lstrip().startswith(self._opens):
            return len(before + closer)
        if not closer or self.open in before or before.count("```") % 2:
            return 0
        on_own_line = before[-1:] in "\n" and after[:1] in "\n"
        unspaced = not before.endswith((" ", *"`'\"(*")) and (
            after[:1].isalnum() or after[:1] in "\n"
        )
        return len(before + closer) if on_own_line or (opened and unspaced) else 0

    def state_after(self, prompt: str, continued: str | None) -> ReasoningState:
        """`continued` is the text of the last message, if the reply goes on with it."""
        if continued and continued.strip():
            return "open" if continued.rfind(self.open) > continued.rfind(self.close) else "closed"
        tail = prompt[-256:].rstrip()
        if tail.endswith((*self._opens, self.open + self.label)):
            return "open"
        # A closer may end in the header of a new message, as every prompt does.
        closed = (
            tail.endswith(self._closes) and tail.rpartition(self.open)[2].strip() in self._closes
        )
        return (
            "closed"
            if closed or (tail.endswith(self._closes) and len(words(self.close)) == 1)
            else "optional"
        )

    def grammar(self, answer: Answer, state: ReasoningState, budget: int | None) -> Grammar:
        """Free reasoning, then the answer. A call begun in the reasoning is held to its grammar."""
        if budget is None:
            drafts = {mark: one_of(calls, _MENTION) for mark, calls in answer.triggers.items()}
            thoughts = dispatch(drafts, self._closes, loop=True)
        else:  # xgrammar counts tokens only in text that has no triggers.
            thoughts = any_text([*self._closes, *answer.triggers], max_tokens=budget)
        last_calls = [sequence(mark, calls) for mark, calls in answer.triggers.items()]
        closer = one_of(*map(text, self._closes))
        layout = text(_BEFORE_SPACED) if answer.spaced else _AFTER_CLOSE
        ending = one_of(sequence(closer, layout, answer.grammar()), *last_calls)
        if state == "open":
            return sequence(thoughts, ending)
        opened = sequence(LAYOUT, self.open + self.label, thoughts, ending)
        return one_of(opened, answer.grammar(excludes=[self.open]))

    def read(self, source: Source, sink: ReasoningSink, state: ReasoningState) -> Reading[None]:
        """Returns once all that follows is answer."""
        start = source.hold()
        opening = yield from source.spaces()
        # Some repeat it after a prompt that has it.
        if opener := (yield from source.accept_any(self._opens)):
            opening += opener + (self.label if (yield from source.accept(self.label)) else "")
            opening += yield from source.spaces()
        elif state == "optional" and not (
            yield from source.attempt(source.accept(self.close), keep=False)
        ):
            source.rewind(start)
            return
        source.release()
        sink.framing(opening)

        space, ordinary = TrailingSpace(), all_but("".join(x[0] for x in self._closes))

        def reasoning(piece: str) -> None:
            if ready := space.feed(piece):
                sink.reasoning(ready)

        while (yield from source.stream(ordinary, reasoning)):
            if closer := (yield from source.accept_any(self._closes)):
                sink.framing(space.take() + closer)
                if sink.spaced:
                    sink.framing((yield from source.accept_any([_BEFORE_SPACED])))
                    return
                start = source.hold()
                layout = yield from source.spaces()
                source.rewind(start)
                # Spaces after the last newline are the indentation of the answer's first line.
                sink.framing(source.take(layout.rfind("\n") + 1 or len(layout)))
                return
            reasoning(source.take(1))
        sink.framing(space.take())
