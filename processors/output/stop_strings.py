"""Ending a reply at a stop string."""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from tokenlane.pipeline.events import Event, Finished, FinishReason, Reasoning, Text, ToolCallEnd
from tokenlane.pipeline.processor import OutputProcessor, OutputStream
from tokenlane.pipeline.request import Chat, InputRequest
from tokenlane.processors.text.matching import longest_open_end

_GLIMPSE = 3  # characters


class StopStrings(OutputProcessor):
    """Ends the reply at the stop string that is completed first. No part of it is sent."""

    honours = ("stop",)
    inline = True

    def notes(self) -> list[str]:
        ends = ", ".join(dict.fromkeys(f"`{end.strip()}`" for end in self.model.end_strings))
        return [f"a chat's reply also ends at the plain text {ends}"] if ends else []

    def open(self, request: InputRequest) -> OutputStream | None:
        # A constrained value ends where its grammar says.
        runs_on = request.sampling.ignore_eos or request.output.format
        ends = self.model.end_strings if isinstance(request.payload, Chat) and not runs_on else ()
        return _Matching(request, ends) if request.output.stop or ends else None


class _Matching(OutputStream):
    """Holds whole events back, so that a token's logprobs never run ahead of its text."""

    def __init__(self, request: InputRequest, ends: tuple[str, ...]) -> None:
        self._asked = request.output.stop
        self._look_for([*self._asked, *ends])
        self._after_calls = [end.lstrip() for end in ends]  # Their parser drops whitespace.
        self._keep = request.output.keep_stop
        self._protected_tokens = request.sampling.min_tokens
        self._tail = ""  # the longest end of the text that may begin a stop string
        self._held: deque[Text] = deque()
        self._held_length = 0

    def _look_for(self, stops: list[str]) -> None:
        self._stops, self._longest = sorted(stops), max(map(len, stops))
        # Finds the start of any stop string, or a part of that at the end of the text.
        whole = map(re.escape, {stop[:_GLIMPSE] for stop in stops})
        begun = (re.escape(x[:n]) + r"\Z" for x in stops for n in range(1, _GLIMPSE))
        self._may_begin = re.compile("|".join(sorted({*whole, *begun}))).search

    def feed(self, event: Event) -> Iterable[Event]:
        if not isinstance(event, Text):
            self._tail = ""
            if isinstance(event, Reasoning):
                self._protected_tokens -= len(event.tokens)
            elif isinstance(event, ToolCallEnd) and self._after_calls:
                self._look_for([*self._stops, *self._after_calls])
                self._after_calls = []
            return (*self._release(), event) if self._held else (event,)
        if not (self._held or self._may_begin(event.text)):
            self._protected_tokens -= len(event.tokens)
            return (event,)
        self._held.append(event)
        self._held_length += len(event.text)
        protected = self._protected_tokens >= max(len(event.tokens), 1)
        self._protected_tokens -= len(event.tokens)
        text = self._tail + event.text
        if not protected and (match := self._first_match(text)):
            end, start = match
            found = text[start:end]
            finished = Finished("stop", stop_string=found if found in self._asked else None)
            return (*self._cut(len(text) - (end if self._keep else start)), finished)
        self._tail = longest_open_end(text, self._stops, self._longest)
        return tuple(self._release(keeping=len(self._tail)))

    def flush(self, reason: FinishReason) -> Iterable[Event]:
        return tuple(self._release())

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """(end, start). Going by the end gives the same match however the text was cut."""
        found = (
            (text.find(stop, max(len(self._tail) - len(stop) + 1, 0)), stop) for stop in self._stops
        )
        return min(((at + len(stop), at) for at, stop in found if at >= 0), default=None)

    def _release(self, keeping: int = 0) -> Iterator[Text]:
        while self._held and self._held_length - len(self._held[0].text) >= keeping:
            self._held_length -= len(self._held[0].text)
            yield self._held.popleft()

    def _cut(self, dropping: int) -> Iterator[Text]:
        yield from self._release(keeping=dropping)
        if length := self._held_length - dropping:
            yield Text(self._held[0].text[:length], self._held[0].tokens)
