"""Grammars of values as Python prints them, where that is not JSON."""

from tokenlane.processors.formats.grammar import (
    Grammar,
    json_value,
    one_of,
    regex,
    repeated,
    sequence,
    text,
)
from tokenlane.processors.formats.parameters import Schema, alternatives, parameter_list

_STRING = r"'([^'\\\x00-\x1f]|\\['\\nrt])*'"
_CONSTANTS: dict[object, list[object]] = {"boolean": [True, False], "null": [None]}
_DEEPEST = 3  # A schema may hold itself. Below this, only JSON is allowed.


def in_python(schema: Schema, depth: int = _DEEPEST) -> list[Grammar]:
    """For scalars and lists of them. With a lesser `depth`, for objects too."""
    kind, definitions = schema.get("type"), schema.get("$defs", {})

    def either(values: list[Schema]) -> Grammar:
        return one_of(
            *(x for each in values for x in (json_value(each), *in_python(each, depth + 1)))
        )

    def member(name: str | None, values: list[Schema]) -> Grammar:
        return sequence(regex(_STRING) if name is None else repr(name), ": ", either(values))

    if kind == "string" and schema.keys() <= {"type", "$defs"}:
        return [regex(_STRING)]
    if kind == "array" and schema.keys() <= {"type", "items", "$defs"} and schema["items"]:
        if depth > _DEEPEST + 1:
            return []
        item = either(alternatives(schema["items"], definitions))
        return [sequence("[", item, repeated(sequence(", ", item)), "]")]
    if kind == "object" and depth < _DEEPEST:
        return [sequence("{", parameter_list(schema, member, ", "), "}")]
    return [text(repr(value)) for value in _CONSTANTS.get(kind) or schema.get("enum", [])]


def python_containers(schema: Schema) -> list[Grammar]:
    return in_python(schema, 1) if schema.get("type") in ("array", "object") else []
