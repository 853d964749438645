"""Server-sent events."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tokenlane.apis.http.long_json import json_pieces

_encode = msgspec.json.Encoder().encode
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
)
_ESCAPED_AT_ONCE = 1 << 20  # bytes
EVENT_END = b"\n\n"
# JSON allows these raw, but some clients split lines on them.
_LINE_BREAKS = {c.encode(): f"\\u{ord(c):04x}".encode() for c in "\x85\u2028\u2029"}


def json_line(data: Any) -> bytes:
    """JSON that no reader takes for several lines. It has no newline at its end."""
    encoded = _encode(data)
    return encoded if encoded.isascii() else b"".join(escaped_lines(encoded))


def sse(data: Any) -> bytes:
    return b"data: %b\n\n" % json_line(data)


def sse_pieces(data: Any) -> Iterator[bytes]:
    """The same, for data that may hold a `LongArray`."""
    yield b"data: "
    for piece in json_pieces(data):
        yield from escaped_lines(piece)
    yield EVENT_END


def escaped_lines(encoded: bytes) -> Iterator[bytes]:
    """JSON in pieces, with no character that a reader might take for a line break."""
    start = 0
    while start < len(encoded):
        end = start + _ESCAPED_AT_ONCE
        while end < len(encoded) and encoded[end] & 0xC0 == 0x80:  # inside a character
            end += 1
        part, start = encoded[start:end], end
        for raw, escaped in () if part.isascii() else _LINE_BREAKS.items():
            part = part.replace(raw, escaped)
        yield part
