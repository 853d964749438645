"""How a request differs from what it was a step ago."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

import msgspec

from tokenlane.pipeline.attachment import Attachment
from tokenlane.pipeline.image import Image, ImagePart
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import InputRequest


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
                n: snapshot(getattr(value, n))
                for n in value.__struct_fields__
                if n not in ("check", "constraint", "share", "timings")
            }
            return (
                fields.pop("payload")
                | fields
                | {"constraint": value.constraint and value.constraint.param}
            )
        case msgspec.Struct():
            return {name: snapshot(getattr(value, name)) for name in value.__struct_fields__}
        case dict():
            return {str(key): snapshot(item) for key, item in value.items()}
        case list() if value and all(type(item) is int for item in value):
            return value.copy()
        case list() | tuple():
            return [snapshot(item) for item in value]
        case str() | int() | float() | None:
            return value
    return repr(value)


def changes(before: Any, after: Any, path: str = "") -> Iterator[Json]:
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from changes(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))
    elif path.endswith("messages") and isinstance(before, list) and isinstance(after, list):
        old, new = ([msgspec.json.encode(message) for message in side] for side in (before, after))
        for _, i, i_end, j, j_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            for offset, pair in enumerate(zip_longest(before[i:i_end], after[j:j_end])):
                yield from changes(*pair, f"{path}[{(i if pair[1] is None else j) + offset}]")
    else:
        yield {"path": path, "before": before, "after": after}
