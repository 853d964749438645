"""Values that are written as bare text: their grammars, and their reading as JSON."""

from tokenlane.processors.formats import value_types
from tokenlane.processors.formats.arguments import dump
from tokenlane.processors.formats.grammar import (
    TEXT_GRAMMARS,
    Grammar,
    any_text,
    json_value,
    regex,
    sequence,
    text,
)
from tokenlane.processors.formats.literals import escape
from tokenlane.processors.formats.parameters import BARE_PATTERN, BARE_START, Schema
from tokenlane.processors.formats.source import Emit

ANY_KEY = regex(r"[\w-]{1,64}")
STRING = frozenset({"string"})
_DECIDING_LENGTH = 64


def is_plain_list(schema: Schema) -> bool:
    """Whether an array's items are all alike, and may be as many as the model likes."""
    counted = schema.get("minItems", 0) > 1 or schema.keys() & {"maxItems", "prefixItems"}
    return not counted and isinstance(schema.get("items"), dict)


def bare_strings(schema: Schema, closers: list[str]) -> list[Grammar]:
    if "enum" in schema:
        return [text(value) for value in schema["enum"] if isinstance(value, str)]
    if schema.get("type", "string") != "string":
        return []
    if TEXT_GRAMMARS in schema:
        return [schema[TEXT_GRAMMARS][1]]
    if BARE_PATTERN in schema:
        return [regex(schema[BARE_PATTERN])]
    start = regex(schema[BARE_START]) if BARE_START in schema else None
    most = schema["maxLength"] - schema.get("minLength", 0) if "maxLength" in schema else None
    if most is not None and all(most < len(closer) for closer in closers):
        # No closer fits, so a pattern will do. Free text would not count bytes that are no UTF-8.
        return [sequence(start, regex(rf"[\s\S]{{0,{most}}}") if most else None)]
    return [sequence(start, any_text(closers, max_chars=most))]


def other_values(schema: Schema, *, flagged: bool) -> list[Grammar]:
    if "enum" in schema:
        return [text(dump(value)) for value in schema["enum"] if not isinstance(value, str)]
    if "type" not in schema:  # Unflagged, any value can be written as text.
        kinds = sorted(value_types.ANY_TYPE - STRING)
        return [json_value({"anyOf": [{"type": kind} for kind in kinds]})] if flagged else []
    spelled = {"boolean": ("True", "False"), "null": ("None",)}.get(schema["type"], ())
    return [] if schema["type"] == "string" else [json_value(schema), *map(text, spelled)]


class BareValue:
    """Streams a value as a string as soon as it can be nothing else; otherwise types it whole."""

    def __init__(self, emit: Emit, types: frozenset[str]) -> None:
        self._emit, self._types = emit, types
        self._pieces: list[str] = []
        self._start = ""
        self._streaming = False

    def add(self, text: str) -> None:
        if self._streaming:
            self._emit(escape(text))
            return
        self._pieces.append(text)
        if len(self._start) < _DECIDING_LENGTH:
            self._start = (self._start + text)[:_DECIDING_LENGTH]
            if value_types.is_surely_string(self._start, self._types):
                self._streaming = True
                self._emit('"' + escape("".join(self._pieces)))

    def finish(self, strings: list[str], *, closed: bool) -> None:
        if not self._streaming:
            whole = "".join(self._pieces)
            if not whole.strip() and "string" not in self._types:  # The model has no value for it.
                return
            is_listed = whole in strings and "string" in self._types
            self._emit(value_types.as_json(whole, STRING if is_listed else self._types))
        elif closed:
            self._emit('"')
