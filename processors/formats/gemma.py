"""Gemma's notation: JSON with bare keys, and strings verbatim between two markers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenlane.pipeline.prompt import Span
from tokenlane.processors.formats.arguments import JsonArguments, OpenCall, dump, fixed
from tokenlane.processors.formats.bare_values import (
    ANY_KEY,
    bare_strings,
    is_plain_list,
    other_values,
)
from tokenlane.processors.formats.grammar import (
    Grammar,
    json_value,
    one_of,
    optional,
    repeated,
    sequence,
)
from tokenlane.processors.formats.literals import GEMMA_QUOTE, Delimited, read_literal
from tokenlane.processors.formats.parameters import (
    BARE_PATTERN,
    BARE_START,
    Schema,
    alternatives,
    parameter_list,
)
from tokenlane.processors.formats.source import Reading

_MOST_COUNTED = 40
_DEEPEST = 4  # A schema may hold itself. Below this, values are JSON, which is read too.


@dataclass(frozen=True)
class GemmaArguments(JsonArguments):
    """`{k:<|"|>v<|"|>,n:1}`"""

    quote: str = GEMMA_QUOTE

    dialect = "gemma"

    def framings(self) -> tuple[str, ...]:
        return (self.quote,)

    def write(self, arguments: Any) -> Iterator[Span]:
        if isinstance(arguments, str):
            yield from (fixed(self.quote), Span(arguments), fixed(self.quote))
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

    def _read_object(self, call: OpenCall) -> Reading[bool]:
        keys = sorted(set(_declared_keys(call.parameters)), key=len, reverse=True)
        return read_literal(call.source, call.emit, self.dialect, Delimited(self.quote, keys))

    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        if self.quote == GEMMA_QUOTE:  # the only one that xgrammar knows
            return json_value(_for_gemma(schema), "gemma")
        return self._object(schema, 0)

    def _object(self, schema: Schema, depth: int) -> Grammar:
        def member(name: str | None, values: list[Schema]) -> Grammar:
            key = ANY_KEY if name is None else name
            return sequence(key, ":", self._value(values, depth + 1))

        return sequence("{", parameter_list(schema, member, ","), "}")

    def _value(self, values: list[Schema], depth: int) -> Grammar:
        choices: list[Grammar] = []
        for value in values:
            choices += (
                sequence(self.quote, x, self.quote) for x in bare_strings(value, [self.quote])
            )
            if depth < _DEEPEST and value.get("type") == "object":
                choices.append(self._object(value, depth))
            elif depth < _DEEPEST and value.get("type") == "array" and is_plain_list(value):
                item = self._value(alternatives(value["items"], value.get("$defs", {})), depth + 1)
                items = sequence(item, repeated(sequence(",", item)))
                choices.append(
                    sequence("[", items if value.get("minItems") else optional(items), "]")
                )
            else:
                choices += other_values(value, flagged=True)
        return one_of(*choices)


def _declared_keys(parameters: Any) -> Iterator[str]:
    """At any depth."""
    pending = [parameters]
    for each in pending:
        if isinstance(each, dict) and isinstance(each.get("properties"), dict):
            yield from each["properties"]
        pending += (
            each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
        )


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
