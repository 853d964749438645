"""msgspec's complaints about an operator's settings, in the operator's terms."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

import msgspec

_PLACE = re.compile(r"(.*?)(?: - at `\$\.?(.*)`)?", re.DOTALL)


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean `{close[0]}`?)" if close else ""


def explain(error: msgspec.ValidationError, kind: type) -> tuple[str, str]:
    """The path of the key at fault, and the cause."""
    placed = _PLACE.fullmatch(str(error))
    assert placed is not None
    cause, path = placed[1], placed[2] or ""
    types = _types_at(kind, path)
    if unknown := re.fullmatch("Object contains unknown field `(.*)`", cause):
        keys = [field.encode_name for each in types for field in getattr(each, "fields", ())]
        # With no space after its colon, a key takes in its value, which may be a secret.
        path = f"{path}.{re.sub('[:=].+', ':…', unknown[1])}".lstrip(".")
        cause = f"there is no such key{suggest(unknown[1], keys)}"
    elif wrong := re.fullmatch("Invalid enum value '(.*)'", cause):
        if values := [str(value) for each in types for value in getattr(each, "values", ())]:
            cause = f"`{wrong[1]}` is not among {', '.join(values)}{suggest(wrong[1], values)}"
    elif cause == "Expected `object` of length <= 1":
        cause = "a step has one name; indent its options under it"
    return path, cause


def _types_at(kind: type, path: str) -> list[Any]:
    types = _opened(msgspec.inspect.type_info(kind))
    for name in re.findall(r"[^\W\d]\w*", path):
        fields = [field for each in types for field in getattr(each, "fields", ())]
        types = [t for field in fields if field.encode_name == name for t in _opened(field.type)]
    return types


def _opened(info: Any) -> list[Any]:
    """With unions and lists replaced by what they hold."""
    if hasattr(info, "item_type"):
        return _opened(info.item_type)
    return [t for each in info.types for t in _opened(each)] if hasattr(info, "types") else [info]
