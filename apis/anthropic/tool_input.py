"""A call's arguments as the `input` of a `tool_use` block, which must be a JSON object."""

import re
from contextlib import suppress

import msgspec

from tokenlane.apis.http.surrogates import decode_json, replace_lone_surrogates
from tokenlane.pipeline.json_strings import read_characters

_MARK = re.compile(r'\\.|["{}\[\],]', re.DOTALL)
_KEY = re.compile(r'\s*"(?:[^"\\]|\\.)*+"\s*:\s*"')
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEEPEST = 128  # The SDK's parser gives up at 200.
_UNREAD = "incomplete_arguments"


class ToolInput:
    """Takes fragments, and gives pieces that join to an object whatever those held.

    Each member is given once it is whole, so one that the token limit cuts is left out. With
    `eager`, a member that is a string is given as it comes, and ends where it was cut.
    """

    def __init__(self, *, eager: bool) -> None:
        self._eager = eager
        self._pending = ""  # an escape that is not whole yet
        self._held: list[str] = []  # of the member, or of all that follows a fault
        self._depth = self._members = 0
        self._quoted = self._streaming = self._closed = self._broken = False

    def feed(self, fragment: str) -> str:
        text, self._pending, pieces = self._pending + fragment, "", list[str]()
        while text and not (self._broken or self._closed):
            text = self._stream(text, pieces) if self._streaming else self._scan(text, pieces)
        self._held.append(text)
        return "".join(pieces)

    def close(self) -> str:
        rest = "".join([*self._held, self._pending]).strip()
        if self._streaming:
            return '"}'
        if self._depth == 1 and not (self._broken or rest[-1:].isdigit()):  # It may lack digits.
            last = self._member(rest) or ""
        elif rest and (self._broken or not self._depth):  # Only a plugin can make these.
            last = self._member(f'"{_UNREAD}": "{_escaped(rest)}"') or ""
        else:
            last = ""
        return last + ("}" if self._members else "{}")

    def _scan(self, text: str, pieces: list[str]) -> str:
        """Returns what is left for another state to read."""
        start = end = 0
        for mark in _MARK.finditer(text):
            end, sign = mark.end(), mark[0]
            if sign == '"' and self._depth:
                self._quoted = not self._quoted
                if self._eager and self._quoted and self._depth == 1:
                    self._held.append(text[start:end])
                    start = end
                    if self._begin_string(pieces):
                        return text[end:]
            elif self._quoted:
                continue
            elif not self._depth:
                if sign != "{" or "".join([*self._held, text[: end - 1]]).strip():
                    self._broken = True
                else:
                    self._depth, self._held, start = 1, [], end
            elif self._depth == 1 and sign in ",}":
                member = "".join([*self._held, text[start : end - 1]])
                if (piece := self._member(member) if member.strip() else "") is None:
                    self._broken = True
                else:
                    pieces.append(piece)
                    self._held, start, self._closed = [], end, sign == "}"
                    self._depth -= self._closed
            else:
                self._depth += (sign in "{[") - (sign in "}]")
                self._broken = not 0 < self._depth <= _DEEPEST
            if self._broken or self._closed:
                return text[start:]
        if text[end:].endswith("\\"):
            text, self._pending = text[:-1], "\\"
        self._held.append(text[start:])
        return ""

    def _begin_string(self, pieces: list[str]) -> bool:
        opening = "".join(self._held)
        if piece := _KEY.fullmatch(opening) and self._member(f'{opening}"'):
            pieces.append(piece[:-1])
            self._held, self._streaming = [], True
        return self._streaming

    def _stream(self, text: str, pieces: list[str]) -> str:
        characters, rest = read_characters(text)
        pieces.append(_escaped(characters))
        closes = rest.startswith('"')
        if not closes and len(rest) < len(r"\ud83d\ude00"):
            self._pending = rest
            return ""
        pieces.append('"')
        self._streaming, self._quoted, self._broken = False, False, not closes
        return rest[closes:]

    def _member(self, member: str) -> str | None:
        """With what stands before it. None if it is not JSON."""
        with suppress(msgspec.DecodeError, RecursionError):
            if decode_json(f"{{{member}}}"):
                self._members += 1
                return ("{" if self._members == 1 else ",") + replace_lone_surrogates(member)
        return None


def _escaped(text: str) -> str:
    return msgspec.json.encode(_SURROGATE.sub("\ufffd", text))[1:-1].decode()
