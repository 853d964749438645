"""Harmony, the format of gpt-oss: a turn is a series of messages, each with a header."""

import re
from dataclasses import dataclass

from tokenlane.pipeline.request import ReasoningState
from tokenlane.processors.formats.framing import comes_next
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
_CHANNEL = re.compile(r"<\|channel\|>\s*([^\s<]*)")
_GARBLED = re.compile(
    r"(?:\s*<\|start\|>\w*|\s*to=[\w.-]+|\s*<\|constrain\|> ?\w*| json\b"
    r"|\s*<\|channel\|>\s*(?:analysis|commentary|final|\w*)[?!.:]*)+\s*"
)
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

    def length_in(self, turn: str, *, opened: bool) -> int:
        return 0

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
            sink.framing(header or (yield from source.accept_any(_HEADER_MARKERS)))
            if not (yield from source.peek()) and source.cut:  # A name may be only part of one.
                return
            if recipient := re.search(r"to=functions\.([^\s<?]+)", header):
                sink.answer(CALL_OPEN + recipient[1] + CALL_AFTER_NAME)
                if (yield from source.peek()) == "{":  # Markers inside its strings are data.
                    yield from read_literal(source, sink.answer)
                emit = sink.answer
            else:
                channel = _CHANNEL.search(header)
                is_answer = not channel or channel[1].startswith(("final", "comment"))
                emit = sink.answer if is_answer else sink.reasoning
                if not (yield from comes_next(source, *_ENDS)) and (yield from source.peek()):
                    emit("\n" * (emit in used))
                    used.add(emit)
            sink.framing((yield from _read_body(source, emit)))


def _read_header(source: Source) -> Reading[str]:
    """Empty, with nothing taken, if what comes is plain text."""
    start = source.hold()
    header = yield from source.spaces()
    if (yield from source.accept("to=")):
        header += "to=" + (yield from _read_words(source))
    while len(header) < _LONGEST_HEADER:
        at_end = not (yield from source.peek())
        if at_end and (source.cut or not _lacks_message_marker(header)):
            source.release()
            return header
        if not at_end and (yield from source.accept(_MESSAGE, or_end=bool(header))):
            source.release()
            return header + _MESSAGE
        for marker in () if at_end else _HEADER_MARKERS:
            if (yield from source.accept(marker, or_end=bool(header))):
                header += marker + (yield from _read_words(source))
                break
        else:
            break
    source.rewind(start)
    # With no `<|message|>`, the body begins where the header's own words end.
    garbled = _GARBLED.match(header)
    return source.take(garbled.end() if garbled else 0)


def _lacks_message_marker(header: str) -> bool:
    garbled = _GARBLED.match(header)
    return garbled.end() < len(header) if garbled else len(header.split()) > 3


def _read_words(source: Source) -> Reading[str]:
    words = ""
    while len(words) < _LONGEST_HEADER and (yield from source.peek()) not in ("<", ""):
        words += source.take(1)
    return words


def _read_body(source: Source, emit: Emit) -> Reading[str]:
    """Returns the marker that ended it."""
    while (yield from source.stream(_UNTIL_TAG, emit)):
        if end := (yield from source.accept_any(_ENDS)):
            return end
        if (yield from comes_next(source, "<|start|>", "<|channel|>")):  # Its end is missing.
            return ""
        emit(source.take(1))
    return ""
