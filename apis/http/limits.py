"""What one request may bring. Each limit is checked before the work that it bounds."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.processor import Options
from tokenlane.pipeline.sizes import format_size, parse_size

Positive = Annotated[int, Meta(ge=1, le=1 << 40)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]

_NOT_STRUCTURE = bytes(set(range(256)).difference(b'"[]{},'))
_SCANNED_AT_ONCE = 1 << 20
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


class Limits(Options, frozen=True, kw_only=True):
    """`server.limits`. A check that fails raises a `RequestError` that names the limit."""

    body_size: int | str = "32MiB"
    file_size: int | str = "200MiB"
    conversation_size: int | str = "128MiB"
    batch_lines: Positive = 50_000
    audio_seconds: Seconds = 7200
    json_depth: Positive = 256
    json_values: Positive = 2_000_000
    fields: Positive = 256
    messages: Positive = 10_000
    tools: Positive = 1024
    n: Positive = 128
    stop_strings: Positive = 256
    stop_length: Positive = 1024
    logprobs: Positive = 20
    batch_inputs: Positive = 2048
    listed_tokens: Positive = 300_000
    schema_size: Positive = 1 << 20
    counted_tokens: Positive = 1 << 20
    generations: Positive = 64
    queue: Positive = 1000
    send_seconds: Seconds = 60
    read_seconds: Seconds = 15
    sockets: Positive = 1000
    socket_seconds: Seconds = 3600
    socket_memory: int | str = "256MiB"

    def __post_init__(self) -> None:
        self.conversation_bytes()
        self.socket_bytes()

    def body_bytes(self) -> int:
        return parse_size(self.body_size, "server.limits.body_size")

    def file_bytes(self) -> int:
        return parse_size(self.file_size, "server.limits.file_size")

    def conversation_bytes(self) -> int:
        return parse_size(self.conversation_size, "server.limits.conversation_size")

    def socket_bytes(self) -> int:
        return parse_size(self.socket_memory, "server.limits.socket_memory")

    def check(self, limit: str, amount: float, param: str | None) -> None:
        if amount > (most := getattr(self, limit)):
            what = f"`{param}`" if param else "The request body"
            message = f"{what} is over the limit of {most} {_UNITS[limit]} (`limits.{limit}`)."
            raise RequestError(message, param=param, code="limit_exceeded")

    def check_json(self, body: bytes) -> int:
        """Without parsing, which holds the GIL and can take thirty times the body's memory.

        Gives the number of values, or 0 if it has so few containers that none was counted.
        """
        if len(body) < self.json_values and body.count(b"[") + body.count(b"{") <= self.json_depth:
            return 0
        marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
        depth, values, quoted = 0, 0, False
        for start in range(0, len(marks), _SCANNED_AT_ONCE):
            part = np.frombuffer(marks, np.uint8)[start : start + _SCANNED_AT_ONCE]
            inside = np.logical_xor.accumulate(part == ord('"')) ^ quoted
            quoted, part = bool(inside[-1]), part[~inside]
            changes = _DEPTH_CHANGE[part]
            depths = changes.cumsum(dtype=np.int32)
            self.check("json_depth", depth + int(depths.max(initial=0)), None)
            depth += int(changes.sum())
            values += int(np.count_nonzero((part == ord(",")) | (changes > 0)))
            self.check("json_values", values, None)
        return values


def too_large(what: str, most: int, limit: str) -> RequestError:
    shown = format_size(most).replace(".0 ", " ")
    message = f"{what} is over the limit of {shown} (`limits.{limit}`)."
    return RequestError(message, code="limit_exceeded", status=413)


_UNITS = {
    "fields": "fields",
    "batch_lines": "requests",
    "audio_seconds": "seconds",
    "schema_size": "bytes",
    "listed_tokens": "tokens, counting each choice",
    "json_depth": "levels: it is nested too deeply",
    "json_values": "JSON values",
    "messages": "messages",
    "tools": "tools",
    "n": "choices",
    "stop_strings": "strings",
    "stop_length": "characters",
    "logprobs": "alternatives",
    "batch_inputs": "inputs, counting each choice",
}
