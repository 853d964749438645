"""What each input processor did to a request."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

import msgspec

from tokenlane.pipeline.chain import run_processor
from tokenlane.pipeline.image import Image, ImagePart
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel


def explain(model: ServedModel, request: InputRequest) -> Json:
    """Prepares the request, here rather than in the preprocess pool."""
    model.apply_caller_settings(request)
    steps, before = [], _plain(request)
    for name, processor in [*model.chain_for(request).steps, ("constrain", model.constrain)]:
        run_processor(name, processor, request)
        milliseconds, after = request.timings[-1].seconds * 1000, _plain(request)
        steps.append(
            {
                "name": name,
                "milliseconds": round(milliseconds, 3),
                "changes": list(_changes("", before, after)),
            }
        )
        before = after
    constraint = request.constraint and msgspec.json.decode(request.constraint.grammars[0])
    return {
        "prompt": str(request.prompt),
        "token_ids": request.token_ids,
        "constraint": constraint,
        "steps": steps,
    }


def _plain(value: Any) -> Any:
    """A snapshot as JSON data, with bulky and private parts summed up."""
    match value:
        case ImagePart():
            return {"image": _plain(value.image) or "not decoded"}
        case Image():
            return f"{value.width}×{value.height}"
        case MarkedText():
            return "".join("[image]" if span.image else span.text for span in value.spans)
        case InputRequest():
            fields = {
                n: _plain(getattr(value, n))
                for n in value.__struct_fields__
                if n not in ("check", "constraint", "timings")
            }
            return (
                fields.pop("payload")
                | fields
                | {"constraint": value.constraint and value.constraint.param}
            )
        case msgspec.Struct():
            return {name: _plain(getattr(value, name)) for name in value.__struct_fields__}
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case str() | int() | float() | None:
            return value
    return repr(value)


def _changes(path: str, before: Any, after: Any) -> Iterator[Json]:
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _changes(f"{path}.{key}".lstrip("."), before.get(key), after.get(key))
    elif path.endswith("messages") and isinstance(before, list) and isinstance(after, list):
        old, new = ([msgspec.json.encode(message) for message in side] for side in (before, after))
        for _, i, i_end, j, j_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            for offset, pair in enumerate(zip_longest(before[i:i_end], after[j:j_end])):
                yield from _changes(f"{path}[{(i if pair[1] is None else j) + offset}]", *pair)
    else:
        yield {"path": path, "before": before, "after": after}
