"""Replacing strings in a reply as it streams."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from tokenlane.pipeline.events import Event, FinishReason, Reasoning, Text, ToolCallArguments
from tokenlane.pipeline.json_strings import read_characters
from tokenlane.pipeline.processor import OutputStream
from tokenlane.processors.formats.literals import escape
from tokenlane.processors.text.matching import open_end

_Piece = Text | Reasoning | ToolCallArguments


class Replacing(OutputStream):
    """In text, reasoning and the strings in tool arguments, however cut. The longest wins."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._table = {old: new for old, new in replacements.items() if old}
        self._last: _Piece | None = None
        self._replacer: _InText | _InJson = _InText(self._table)

    def feed(self, event: Event) -> Iterable[Event]:
        if not (self._table and isinstance(event, _Piece)):
            return (*self.flush("stop"), event)
        earlier: Iterable[Event] = ()
        if type(event) is not type(self._last):
            earlier = self.flush("stop")
            kind = _InJson if isinstance(event, ToolCallArguments) else _InText
            self._replacer = kind(self._table)
        self._last = event
        ready = self._replacer.feed(event.text, final=False)
        has_tokens = not isinstance(event, ToolCallArguments) and event.tokens
        return (*earlier, replace(event, text=ready)) if ready or has_tokens else earlier

    def flush(self, reason: FinishReason) -> Iterable[Event]:
        last, self._last = self._last, None
        if last is None or not (rest := self._replacer.feed("", final=True)):
            return ()
        # Its tokens have gone out already.
        return [
            replace(last, text=rest) if isinstance(last, ToolCallArguments) else type(last)(rest)
        ]


class _InText:
    def __init__(self, table: Mapping[str, str]) -> None:
        self._table, self._held = table, ""
        self._pattern = re.compile("|".join(map(re.escape, sorted(table, key=len, reverse=True))))

    def feed(self, fragment: str, *, final: bool) -> str:
        text, done, at = self._held + fragment, [], 0
        while True:
            waiting = 0 if final else max(len(open_end(text[at:], old)) for old in self._table)
            undecided = len(text) - waiting
            if not (found := self._pattern.search(text, at)) or found.start() >= undecided:
                break
            done += [text[at : found.start()], self._table[found[0]]]
            at = found.end()
        self._held = text[undecided:]
        return "".join(done) + text[at:undecided]


class _InJson:
    """Within decoded strings only, so that escapes hide nothing and the JSON stays valid."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._string, self._inside, self._unread = _InText(table), False, ""

    def feed(self, fragment: str, *, final: bool) -> str:
        text, done = self._unread + fragment, []
        while True:
            if self._inside:
                decoded, text = read_characters(text)
                closed = text.startswith('"')
                ready = self._string.feed(decoded, final=final or closed)
                done.append(escape(ready).encode(errors="backslashreplace").decode())
                if not closed:
                    break
            before, quote, text = text.partition('"')
            done += [before, quote]
            if not quote:
                break
            self._inside = not self._inside
        self._unread = text
        return "".join(done) + (text if final else "")
