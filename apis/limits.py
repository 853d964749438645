"""What one request may bring. Each limit is checked before the work that it bounds."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.processor import Options
from tokenlane.pipeline.sizes import parse_size

Positive = Annotated[int, Meta(ge=1, le=1 << 40)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]

_NOT_STRUCTURE = bytes(set(range(256)).difference(b'"[]{},'))
_SCANNED_AT_ONCE = 1 << 20
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


class Limits(Options, frozen=True, kw_only=True):
    body_size: int | str = "32MiB"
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
    queue: Positive = 1000
    send_seconds: Seconds = 60
    read_seconds: Seconds = 15

    def body_bytes(self) -> int:
        return parse_size(self.body_size, "server.limits.body_size")

    def check(self, limit: str, amount: float, param: str | None) -> None:
        if amount > (most := getattr(self, limit)):
            what = f"`{param}`" if param else "The request body"
            message = f"{what} is over the limit of {most} {_UNITS[limit]} (`limits.{limit}`)."
            raise RequestError(message, param=param, code="limit_exceeded")

    def check_json(self, body: bytes) -> None:
        """Without parsing, which holds the GIL and can take thirty times the body's memory."""
        if len(body) < self.json_values and body.count(b"[") + body.count(b"{") <= self.json_depth:
            return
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

    def check_fields(self, fields: Mapping[str, Any], *, conversation: bool) -> None:
        """The APIs share these names. A value of the wrong type is left to its reader."""
        self.check("fields", len(fields), None)
        for param in fields.keys() & _FORMATS:
            self.check("schema_size", len(msgspec.json.encode(fields[param])), param)
        for param, limit in (_ARRAYS | ({"input": "messages"} if conversation else {})).items():
            if isinstance(value := fields.get(param), list):
                self.check(limit, len(value), param)
        for param, limit in _NUMBERS.items():
            if isinstance(value := fields.get(param), int):
                self.check(limit, value, param)
        stop, prompt, n = fields.get("stop"), fields.get("prompt"), fields.get("n", 1)
        for each in stop if isinstance(stop, list) else [stop]:
            self.check("stop_length", len(each) if isinstance(each, str) else 0, "stop")
        sequences = n if isinstance(n, int) else 1
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            self.check("batch_inputs", sequences := sequences * len(prompt), "prompt")
        for param in ("logit_bias", "stop_token_ids"):
            if isinstance(value := fields.get(param), dict | list):
                self.check("listed_tokens", len(value) * sequences, param)


_ARRAYS = {"messages": "messages", "tools": "tools", "stop": "stop_strings"} | dict.fromkeys(
    ("items", "documents", "label_token_ids"), "batch_inputs"
)
_NUMBERS = {"n": "n"} | dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), "logprobs")
_FORMATS = {"response_format", "text", "structured_outputs", "structural_tag", "json_schema"} | {
    *("regex", "ebnf", "grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
}
_UNITS = {
    "fields": "fields",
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
