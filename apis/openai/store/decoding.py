"""Reading stored items and events, whose logprobs may run to a hundred megabytes."""

from typing import Any

import msgspec
from msgspec import Raw

from tokenlane.apis.http.long_decoding import decode_in_parts

_LONG_BYTES = 1 << 20
_LOGPROBS = b'"logprobs":[{"token":'


def decode_stored(data: bytes) -> Any:
    """Long logprobs stay encoded, since they are only ever written out again."""
    if len(data) <= _LONG_BYTES or _LOGPROBS not in data:
        return decode_in_parts(data)
    if data.startswith(b"["):
        return [decode_stored(bytes(each)) for each in msgspec.json.decode(data, type=list[Raw])]
    members = msgspec.json.decode(data, type=dict[str, Raw])
    return {
        name: value if name == "logprobs" else decode_stored(bytes(value))
        for name, value in members.items()
    }
