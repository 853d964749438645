"""Harmony, the format of gpt-oss: a turn is a series of messages, each with a header."""

import re
from dataclasses import dataclass

from tokenlane.pipeline.request import ReasoningState
from tokenlane.processors.formats.grammar import (
    Answer,
    Grammar,
    any_text,
    one_of,
    optional,
    repeated,
    sequence,
    text,
)
from tokenlane.processors.formats.literals import read_literal
from tokenlane.processors.formats.reasoning_format import ReasoningFormat, ReasoningSink
from tokenlane.processors.formats.source import Emit, Reading, Source, all_but

# A call leaves the splitter under this header, whichever of its spellings the model chose.
CALL_OPEN = "<|channel|>commentary to=functions."
CALL_AFTER_NAME = " <|constrain|>json<|message|>"

_HEADER_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>")
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_WORDS = re.compile(r"[\w\s.=/:-]+")
_LONGEST_HEADER = 256
_UNTIL_TAG = all_but("<")


@dataclass(frozen=True, kw_only=True)
class Harmony(ReasoningFormat):
    """A message's header, not a marker, says whether it is reasoning, a call or the answer."""

    def framings(self) -> tuple[str, ...]:
        return (*_HEADER_MARKERS, _MESSAGE, *_ENDS)

    def history_markers(self) -> tuple[str, ...]:
        """None: the same markers begin a system message."""
        return ()

    def is_used_by(self, template_text: str) -> bool:
        return self.open in template_text

    def state_after(self, prompt: str, continued: str | None) -> ReasoningState:
        return "optional" if continued is None else "closed"

    def grammar(self, answer: Answer, state: ReasoningState, budget: int | None) -> Grammar:
        def message(header: str, most: int | None = None) -> Grammar:
            body = any_text(self.framings(), max_tokens=most)
            return sequence(header, body, "<|end|><|start|>assistant")

        thoughts = (repeated if budget is None else optional)(message(self.open, budget))
        final = sequence(
            "<|channel|>final",
            optional(text(" <|constrain|>json")),
            _MESSAGE,
            answer.content or any_text(self.framings()),
        )
        is_free = answer.calls and not (answer.content or answer.must_call)
        preamble = optional(message(f"<|channel|>commentary{_MESSAGE}")) if is_free else None
        return sequence(
            thoughts, preamble, one_of(answer.calls, None if answer.must_call else final)
        )

    def read(self, source: Source, sink: ReasoningSink, state: ReasoningState) -> Reading[None]:
        used: set[Emit] = set()
        while (yield from source.peek()):
            header = yield from _read_header(source)
            sink.framing(header)
            if not (yield from source.peek()) and source.cut:  # A name may be only part of one.
                return
            if recipient := re.search(r"to=functions\.([^\s<]+)", header):
                sink.answer(CALL_OPEN + recipient[1] + CALL_AFTER_NAME)
                if (yield from source.peek()) == "{":  # Markers inside its strings are data.
                    yield from read_literal(source, sink.answer)
                emit = sink.answer
            else:
                emit = (
                    sink.reasoning if re.search(r"channel\|>\s*analysis", header) else sink.answer
                )
                if emit in used and (yield from source.peek()):
                    emit("\n")
                used.add(emit)
            sink.framing((yield from _read_body(source, emit)))


def _read_header(source: Source) -> Reading[str]:
    """Empty, with nothing taken, if what comes is plain text."""
    start = source.hold()
    header = yield from source.spaces()
    if (yield from source.accept("to=")):
        header += "to=" + (yield from source.read(_HEADER_WORDS))
    while len(header) < _LONGEST_HEADER:
        at_end = not (yield from source.peek())
        if at_end and not source.cut and len(header.split()) > 3:
            break
        if at_end or (yield from source.accept(_MESSAGE, or_end=bool(header))):
            source.release()
            return header if at_end else header + _MESSAGE
        for marker in _HEADER_MARKERS:
            if (yield from source.accept(marker, or_end=bool(header))):
                header += marker + (yield from source.read(_HEADER_WORDS))
                break
        else:
            break
    source.rewind(start)
    return ""


def _read_body(source: Source, emit: Emit) -> Reading[str]:
    """Returns the marker that ended it."""
    while (yield from source.stream(_UNTIL_TAG, emit)):
        for end in _ENDS:
            if (yield from source.accept(end)):
                return end
        emit(source.take(1))
    return ""
