"""A custom tool's input, out of the `{"input": "..."}` in which the model writes it."""

import re

import msgspec

from tokenlane.pipeline.json_strings import read_characters

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64


class _Arguments(msgspec.Struct):
    input: str


class CustomInput:
    """Takes a call's arguments in fragments, and gives the input's text as it comes."""

    def __init__(self) -> None:
        self._pending = ""
        self._opened = False

    def feed(self, fragment: str) -> str:
        self._pending += fragment
        if not self._opened:
            if not (opening := _OPENING.match(self._pending, 0, _LONGEST_OPENING)):
                return ""
            self._opened, self._pending = True, self._pending[opening.end() :]
        text, self._pending = read_characters(self._pending)
        return text.encode(errors="replace").decode()

    def flush(self) -> str:
        """Arguments that hold no `input` string are passed on as they are."""
        if self._opened:
            return ""
        try:
            return msgspec.json.decode(self._pending, type=_Arguments).input
        except (ValueError, RecursionError):
            return self._pending
