"""Giving a type to a value that a format writes as bare text."""

import re
from typing import Any

import msgspec

from tokenlane.processors.formats.literals import NUMBER, WORDS, escape, mended

ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})

_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array"}
_NAMES |= {dict: "object", type(None): "null"}
_ALIASES = {"integer": "number", "int": "number", "float": "number", "str": "string"}
_ALIASES |= {"bool": "boolean", "list": "array", "dict": "object"}
_STARTS = {
    "number": re.compile(r"[-0-9][-+.eE0-9]*\s*"),
    "array": re.compile(r"\[.*", re.DOTALL),
    "object": re.compile(r"\{.*", re.DOTALL),
}
_MOST_SCHEMAS = 200  # References can loop, or fan out exponentially.


def follow_reference(reference: Any, root: Any) -> Any:
    """The schema that a local `$ref` points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or is combined from."""
    found = [schema] if isinstance(schema, dict) else []
    for current in found:
        inner = [follow_reference(current.get("$ref"), root)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            inner += current[keyword] if isinstance(current.get(keyword), list) else []
        found += [each for each in inner if isinstance(each, dict)][: _MOST_SCHEMAS - len(found)]
    return found


def _schemas_of(parameters: Any, name: str) -> list[Any]:
    objects = _alternatives(parameters, parameters)
    listed = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
    return [properties[name] for properties in listed if name in properties]


def declared_types(parameters: Any, name: str) -> frozenset[str] | None:
    """The JSON types that a tool's parameter may have. None: the tool does not declare it."""
    schemas = _schemas_of(parameters, name)
    return schema_types(schemas, parameters) if schemas else None


def inner_schema(parameters: Any, name: str | None) -> dict[str, Any]:
    """Of a property, or with no name of the items. References in it can still be followed."""
    outer = _alternatives(parameters, parameters)
    if name is None:
        schemas = [each.get("items") for each in outer]
    else:
        schemas = _schemas_of(parameters, name) or [x.get("additionalProperties") for x in outer]
    shared = {k: v for each in outer[:1] for k, v in each.items() if k in ("$defs", "definitions")}
    return {"anyOf": schemas, **shared}


def type_name(value: Any) -> str:
    return _NAMES[type(value)]


def listed_strings(parameters: Any, name: str) -> list[str]:
    """The strings in a parameter's `enum` or `const`. They are strings whatever they look like."""
    schemas = (x for top in _schemas_of(parameters, name) for x in _alternatives(top, parameters))
    return [value for schema in schemas for value in _listed(schema) if isinstance(value, str)]


def _listed(schema: dict[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def undeclared_types(parameters: Any) -> frozenset[str]:
    objects = _alternatives(parameters, parameters)
    return schema_types([each.get("additionalProperties") for each in objects], parameters)


def schema_types(schemas: list[Any], root: Any) -> frozenset[str]:
    types: set[str] = set()
    for schema in (each for top in schemas for each in _alternatives(top, root)):
        declared = schema.get("type", [])
        for name in declared if isinstance(declared, list) else [declared]:
            types.add(_ALIASES.get(str(name), str(name)))
        types.update(_NAMES[type(value)] for value in _listed(schema))
        if schema.get("nullable") is True and declared:
            types.add("null")
    return frozenset(types & ANY_TYPE) or ANY_TYPE


def is_surely_string(start: str, types: frozenset[str]) -> bool:
    """Whether a value that begins so can be streamed as a string."""
    start = start.lstrip()
    if "string" not in types or (not start and len(types) > 1):
        return False
    if types & {"boolean", "null"} and any(word.startswith(start.rstrip()) for word in WORDS):
        return False
    return not any(_STARTS[name].fullmatch(start) for name in types & _STARTS.keys())


def as_json(text: str, types: frozenset[str]) -> str:
    """Another type wins over string where both fit. Text that fits no type stays a string."""
    written, whole = mended(text)
    try:
        kind = "number" if NUMBER.fullmatch(written) else type_name(msgspec.json.decode(written))
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    if "string" in types:  # Then only exact JSON is taken for something else.
        fits = whole and kind in types and written == WORDS.get(text.strip(), text.strip())
    else:
        fits = whole
    return written if fits and kind != "string" else f'"{escape(text)}"'
