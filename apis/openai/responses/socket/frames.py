"""The frames that a client sends, as far as the socket has to read them."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from tokenlane.apis.http.body import invalid, unsupported
from tokenlane.apis.http.surrogates import replace_lone_surrogates
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

CREATE, STEER, INTERRUPT = "response.create", "response.steer", "response.interrupt"

_LANE = re.compile(r"[\w.-]{1,256}", re.ASCII)


class Envelope(Struct):
    type: str | None = None
    stream_id: str | None = None
    response_id: str | None = None  # the one to interrupt

    @property
    def lane(self) -> str | None:
        return self.stream_id if _LANE.fullmatch(self.stream_id or "") else None


def read_envelope(frame: bytes) -> Envelope:
    """Skips all else, so it needs no limits. What is wrong with a frame is found in its turn."""
    with suppress(ValueError, RecursionError):
        try:
            return msgspec.json.decode(frame, type=Envelope)
        except msgspec.DecodeError:
            text = replace_lone_surrogates(frame.decode("utf-8-sig"))
        return msgspec.json.decode(text, type=Envelope)
    return Envelope()


def as_body(fields: Json) -> Json:
    """The fields of a `response.create`, as those of a POST."""
    kind, lane = fields.get("type"), fields.get("stream_id", "default")
    if kind is None:
        raise RequestError(f"`type` is required, and must be `{CREATE}`.", param="type")
    if str(kind).startswith("content_part_buffer."):
        raise unsupported("type", "this server has no content buffers; put the data in the message")
    if kind in (STEER, INTERRUPT):  # It comes here only if its envelope could not be read.
        raise RequestError("`stream_id` and `response_id` must be strings.")
    if kind != CREATE:
        raise invalid(
            "type", f"it must be `{CREATE}`, `{STEER}` or `{INTERRUPT}`, not `{kind!s:.60}`"
        )
    if not (isinstance(lane, str) and _LANE.fullmatch(lane)):
        raise invalid("stream_id", "it must be 1 to 256 letters, digits, `_`, `-` or `.`")
    if fields.get("background") is True:
        raise unsupported("background", "a socket has no background responses; use HTTP")
    return {name: value for name, value in fields.items() if name not in Envelope.__struct_fields__}


def as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given
