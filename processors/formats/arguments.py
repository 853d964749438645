"""The notations for a call's arguments. Each can write them, and read them as a JSON stream."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenlane.pipeline.prompt import Span
from tokenlane.processors.formats.framing import accept, comes_next
from tokenlane.processors.formats.grammar import (
    Grammar,
    json_value,
    one_of,
    regex,
    repeated,
    sequence,
    text,
)
from tokenlane.processors.formats.literals import GEMMA_QUOTE, Dialect, escape, read_literal
from tokenlane.processors.formats.parameters import BARE_PATTERN, BARE_START, Schema, parameter_list
from tokenlane.processors.formats.source import Emit, Reading, Source, all_but

_MOST_COUNTED = 40
_PYTHON_STRING = r"'([^'\\\x00-\x1f]|\\['\\nrt])*'"
_KEYWORD = all_but("=(),'\"\n")


def fixed(text: str) -> Span:
    return Span(text, trusted=True)


dump = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True, slots=True)
class OpenCall:
    """What a notation needs while it reads one call."""

    source: Source
    emit: Emit
    parameters: Any  # the tool's JSON Schema
    ends: tuple[str, ...]  # framings that may follow the arguments


class Arguments(ABC):
    """One notation. What `write` gives, `read` reads back and `grammar` allows."""

    opening = ""

    def framings(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def write(self, arguments: dict[str, Any]) -> Iterator[Span]: ...

    @abstractmethod
    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        """What follows `opening`. The schema has been simplified."""

    @abstractmethod
    def begins(self, call: OpenCall) -> Reading[bool]:
        """Whether arguments in this notation come next. Takes and emits nothing."""

    @abstractmethod
    def read(self, call: OpenCall) -> Reading[bool]:
        """False if they break off."""


class JsonArguments(Arguments):
    """`{"k": 1}`"""

    dialect: Dialect = "json"

    def write(self, arguments: dict[str, Any]) -> Iterator[Span]:
        yield Span(dump(arguments))

    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        return json_value(schema)

    def begins(self, call: OpenCall) -> Reading[bool]:
        return comes_next(call.source, "{", *call.ends)

    def read(self, call: OpenCall) -> Reading[bool]:
        if not (yield from comes_next(call.source, "{")):
            call.emit("{}")
            return True
        yield from call.source.spaces()
        return (yield from read_literal(call.source, call.emit, self.dialect))


class GemmaArguments(JsonArguments):
    """`{k:<|"|>v<|"|>,n:1}`"""

    dialect = "gemma"

    def framings(self) -> tuple[str, ...]:
        return (GEMMA_QUOTE,)

    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        return json_value(_for_gemma(schema), "gemma")

    def write(self, arguments: Any) -> Iterator[Span]:
        if isinstance(arguments, str):
            yield from (fixed(GEMMA_QUOTE), Span(arguments), fixed(GEMMA_QUOTE))
        elif isinstance(arguments, dict):
            yield Span("{")
            for index, key in enumerate(sorted(arguments, key=str.lower)):
                yield Span(f"{',' if index else ''}{key}:")
                yield from self.write(arguments[key])
            yield Span("}")
        elif isinstance(arguments, list):
            yield Span("[")
            for index, item in enumerate(arguments):
                yield Span("," if index else "")
                yield from self.write(item)
            yield Span("]")
        else:
            yield Span(dump(arguments))


def _for_gemma(schema: Any, *, listing: bool = False) -> Any:
    """With bare strings, and properties in the order that it was trained on."""
    if isinstance(schema, list):
        return [_for_gemma(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if BARE_PATTERN in schema and not listing:
        return {"type": "string", "pattern": schema[BARE_PATTERN]}
    if BARE_START in schema and not listing:  # xgrammar ignores lengths in this style.
        most = schema["maxLength"] - schema["minLength"] if "maxLength" in schema else None
        rest = r"([^<]|<[^|])*" if most is None or most > _MOST_COUNTED else f"[^<]{{0,{most}}}"
        return {"type": "string", "pattern": schema[BARE_START] + rest}
    return {
        key: _for_gemma(schema[key], listing=key == "properties" and not listing)
        for key in (sorted(schema, key=str.lower) if listing else schema)
    }


class KeywordArguments(Arguments):
    """`(k='v', n=1)`. Not read with Python's parser: legal names such as `a-b` would fail it."""

    opening = "("

    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        def parameter(name: str | None, values: list[Schema]) -> Grammar:
            key = regex(r"[A-Za-z_]\w{0,63}") if name is None else name
            spellings = (x for value in values for x in (json_value(value), *_in_python(value)))
            return sequence(key, "=", one_of(*spellings))

        return sequence(parameter_list(schema, parameter, ", "), ")")

    def write(self, arguments: dict[str, Any]) -> Iterator[Span]:
        yield Span("(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")")

    def begins(self, call: OpenCall) -> Reading[bool]:
        def opening(source: Source) -> Reading[bool]:
            if not (yield from source.accept("(")):
                return False
            key = (yield from source.read(_KEYWORD)).strip()
            return (yield from source.accept("=" if key else ")"))

        return call.source.attempt(opening(call.source), keep=False)

    def read(self, call: OpenCall) -> Reading[bool]:
        source, comma = call.source, ""
        source.take(1)
        call.emit("{")
        while not (yield from accept(source, ")")):
            yield from source.spaces()
            start = source.hold()
            key = (yield from source.read(_KEYWORD)).strip()
            if not key or not (yield from accept(source, "=")):
                source.rewind(start)
                return False
            source.release()
            call.emit(f'{comma}"{escape(key)}": ')
            yield from source.spaces()
            if not (yield from read_literal(source, call.emit, "python")):
                return False
            yield from accept(source, ",")
            comma = ", "
        call.emit("}")
        return True


def _in_python(schema: Schema) -> list[Grammar]:
    """The spellings that JSON lacks, for scalars and lists of them."""
    kind = schema.get("type")
    constants: dict[Any, list[Any]] = {"boolean": [True, False], "null": [None]}
    if kind == "string" and schema.keys() <= {"type", "$defs"}:
        return [regex(_PYTHON_STRING)]
    if kind == "array" and schema.keys() <= {"type", "items", "$defs"} and schema["items"]:
        item = one_of(
            json_value(schema["items"] | _definitions(schema)), *_in_python(schema["items"])
        )
        return [sequence("[", item, repeated(sequence(", ", item)), "]")]
    return [text(repr(value)) for value in constants.get(kind) or schema.get("enum", [])]


def _definitions(schema: Schema) -> Schema:
    return {"$defs": schema["$defs"]} if "$defs" in schema else {}
