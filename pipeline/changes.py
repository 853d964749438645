"""How a request differs from what it was a step ago."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest
from operator import eq
from typing import Any
from zlib import crc32

import msgspec

from tokenlane.pipeline.attachment import Attachment
from tokenlane.pipeline.image import Image, ImagePart
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.sizes import format_size

_FREE_FORM = ("extra", "template_arguments", "tools", "logit_bias", "engine_fields")
_MOST_BYTES = 1 << 20
_MOST_PAIRS = 250_000  # of messages to compare


def snapshot(value: Any) -> Any:
    """As JSON data, with bulky and private parts summed up."""
    match value:
        case ImagePart():
            return {"image": snapshot(value.image) or "not decoded"}
        case Attachment():
            return {value.kind: value.name or value.file_id or "not read"}
        case Image():
            return f"{value.width}×{value.height}"
        case MarkedText():
            return "".join("[image]" if span.image else span.text for span in value.spans)
        case InputRequest():
            fields = {
                n: _field(value, n)
                for n in value.__struct_fields__
                if n not in ("check", "constraint", "share", "timings")
            }
            return (
                fields.pop("payload")
                | fields
                | {"constraint": value.constraint and value.constraint.param}
            )
        case msgspec.Struct():
            return {name: _field(value, name) for name in value.__struct_fields__}
        case dict():
            return {str(key): snapshot(item) for key, item in value.items()}
        case list() if value and all(type(item) is int for item in value):
            return value.copy()
        case list() | tuple():
            return [snapshot(item) for item in value]
        case str() | int() | float() | None:
            return value
    return repr(value)


def _field(owner: msgspec.Struct, name: str) -> Any:
    """A client's own JSON may hold millions of values, and is copied twice for each step."""
    if (value := getattr(owner, name)) and name in _FREE_FORM:
        with suppress(TypeError, ValueError, OverflowError):  # A plugin has put its own there.
            if len(encoded := msgspec.json.encode(value)) > _MOST_BYTES:
                return f"{format_size(len(encoded))} of JSON, with the CRC {crc32(encoded):08x}"
    return snapshot(value)


def _edits(old: list[bytes], new: list[bytes]) -> Iterator[tuple[int, int, int, int]]:
    """The runs that differ. Matching is quadratic, so too many are only paired in order."""
    head = sum(takewhile(bool, map(eq, old, new)))
    tail = sum(takewhile(bool, map(eq, old[head:][::-1], new[head:][::-1])))
    gone, come = old[head : len(old) - tail], new[head : len(new) - tail]
    if len(gone) * len(come) > _MOST_PAIRS:
        yield head, head + len(gone), head, head + len(come)
        return
    for _, i, i_end, j, j_end in SequenceMatcher(None, gone, come, autojunk=False).get_opcodes():
        yield head + i, head + i_end, head + j, head + j_end


def changes(before: Any, after: Any, path: str = "") -> Iterator[Json]:
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from changes(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))
    elif path.endswith("messages") and isinstance(before, list) and isinstance(after, list):
        old, new = ([msgspec.json.encode(message) for message in side] for side in (before, after))
        for i, i_end, j, j_end in _edits(old, new):
            for offset, pair in enumerate(zip_longest(before[i:i_end], after[j:j_end])):
                yield from changes(*pair, f"{path}[{(i if pair[1] is None else j) + offset}]")
    else:
        yield {"path": path, "before": before, "after": after}
