"""Items and events as they are kept: JSON, and beside it any compressed arrays that they hold.

A database driver copies a value with the GIL held, and logprobs may run to a hundred megabytes.
"""

import secrets
from collections import defaultdict
from typing import Any

import msgspec

from tokenlane.apis.http.long_decoding import decode_in_parts
from tokenlane.apis.http.long_json import CompressedArray

_PAIR = b"\x92"  # begins a pair in MessagePack, and nothing in JSON


def encode_stored(value: Any) -> bytes:
    """In the JSON, a random name stands for each array, so no client's text is taken for one."""
    names: dict[CompressedArray, str] = defaultdict(secrets.token_hex)
    text = msgspec.json.encode(value, enc_hook=names.__getitem__)
    if not names:
        return text
    return msgspec.msgpack.encode((text, {name: array.blocks for array, name in names.items()}))


def decode_stored(data: bytes) -> Any:
    if not data.startswith(_PAIR):
        return decode_in_parts(data)
    text, named = msgspec.msgpack.decode(data, type=tuple[bytes, dict[str, list[bytes]]])
    arrays = {name: CompressedArray(blocks) for name, blocks in named.items()}
    return _with_arrays(decode_in_parts(text), arrays)


def _with_arrays(value: Any, arrays: dict[str, CompressedArray]) -> Any:
    match value:
        case dict():
            return {name: _with_arrays(member, arrays) for name, member in value.items()}
        case list():
            return [_with_arrays(item, arrays) for item in value]
        case _:
            return arrays.get(value, value)
