"""Server-sent events."""

from typing import Any

import msgspec

_encode = msgspec.json.Encoder().encode
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
)
# JSON allows these raw, but some clients split lines on them.
_LINE_BREAKS = {c.encode(): f"\\u{ord(c):04x}".encode() for c in "\x85\u2028\u2029"}


def sse(data: Any) -> bytes:
    encoded = _encode(data)
    if not encoded.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            encoded = encoded.replace(raw, escaped)
    return b"data: %b\n\n" % encoded
