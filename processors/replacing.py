"""Replacing strings in a reply as it streams."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from tokenlane.pipeline.events import Event, FinishReason, Reasoning, Text, ToolCallArguments
from tokenlane.pipeline.processor import OutputStream
from tokenlane.processors.formats.literals import escape
from tokenlane.processors.stop_strings import open_end

_Piece = Text | Reasoning | ToolCallArguments


class Replacing(OutputStream):
    """In text, reasoning and tool arguments, however the strings are cut. The longest wins."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._plain = {old: new for old, new in replacements.items() if old}
        self._in_json = {escape(old): escape(new) for old, new in self._plain.items()}
        self._held: _Piece | None = None

    def feed(self, event: Event) -> Iterable[Event]:
        if not (self._plain and isinstance(event, _Piece)):
            return (*self.flush("stop"), event)
        if type(event) is not type(self._held):
            return (*self.flush("stop"), *self._advance(event, final=False))
        assert self._held is not None
        return self._advance(replace(event, text=self._held.text + event.text), final=False)

    def flush(self, reason: FinishReason) -> Iterable[Event]:
        return self._advance(self._held, final=True) if self._held else ()

    def _advance(self, event: _Piece, *, final: bool) -> list[Event]:
        table, text = (
            self._in_json if isinstance(event, ToolCallArguments) else self._plain,
            event.text,
        )
        pattern = re.compile("|".join(map(re.escape, sorted(table, key=len, reverse=True))))
        done, at = [], 0
        while True:
            undecided = len(text) - (
                0 if final else max(len(open_end(text[at:], old)) for old in table)
            )
            if not (found := pattern.search(text, at)) or found.start() >= undecided:
                break
            done += [text[at : found.start()], table[found[0]]]
            at = found.end()
        rest = replace(event, text=text[undecided:])
        # The tokens go out now, so they must not go out again with the rest.
        if not isinstance(rest, ToolCallArguments):
            rest = type(rest)(rest.text)
        self._held = rest if rest.text else None
        ready = "".join(done) + text[at:undecided]
        has_tokens = not isinstance(event, ToolCallArguments) and event.tokens
        return [replace(event, text=ready)] if ready or has_tokens else []
