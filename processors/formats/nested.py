"""Arguments written as elements within elements: `<k><item>1</item></k>`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenlane.pipeline.prompt import Span
from tokenlane.processors.formats import value_types
from tokenlane.processors.formats.arguments import OpenCall
from tokenlane.processors.formats.bare_values import BareValue, is_plain_list
from tokenlane.processors.formats.framing import accept, comes_next
from tokenlane.processors.formats.grammar import Grammar, one_of, repeated, sequence
from tokenlane.processors.formats.literals import Prefixed, escape
from tokenlane.processors.formats.parameters import Schema, alternatives, parameter_list
from tokenlane.processors.formats.source import Emit, Reading, all_but
from tokenlane.processors.formats.tagged import TaggedArguments

_DEEPEST_GRAMMAR = 4  # A schema may hold itself. Below this, values are JSON, which is read too.
_DEEPEST = 32


@dataclass(frozen=True, kw_only=True)
class NestedArguments(TaggedArguments):
    """An object's members are tagged like the parameters, and a list's under the key `item`."""

    item: str = "item"

    def framings(self) -> tuple[str, ...]:
        opener = self.before_key + self.item + self.before_value
        return (*super().framings(), opener, self._closer(self.item))

    def _write_value(self, value: Any) -> Iterator[Span]:
        if isinstance(value, dict):
            yield from self.write(value)
        elif isinstance(value, list):
            for each in value:
                yield from self.write({self.item: each})
        else:
            yield from super()._write_value(value)

    def _values(
        self, name: str | None, values: list[Schema], ends: tuple[str, ...], depth: int = 0
    ) -> Grammar:
        def member(key: str | None, inner: list[Schema]) -> Grammar:
            return self._element(key, self._values(key, inner, ends, depth + 1))

        nested: list[Grammar] = []
        flat: list[Schema] = []
        for value in values:
            kind = value.get("type") if depth < _DEEPEST_GRAMMAR else None
            if kind == "object":
                nested.append(parameter_list(value, member))
            elif kind == "array" and is_plain_list(value):
                item = member(self.item, alternatives(value["items"], value.get("$defs", {})))
                nested.append(sequence(item if value.get("minItems") else None, repeated(item)))
            else:
                flat.append(value)
        return one_of(
            super()._values(name, flat, ends) if flat else None,
            sequence(self.before_value, one_of(*nested)) if nested else None,
        )

    def _read_value(
        self, call: OpenCall, emit: Emit, key: str, types: frozenset[str], seen: set[str]
    ) -> Reading[bool]:
        if not types & {"array", "object"}:
            return (yield from super()._read_value(call, emit, key, types, seen))
        schema = value_types.inner_schema(call.parameters, key)
        return (yield from self._read_element(replace(call, emit=emit, parameters=schema), key, 0))

    def _read_element(self, call: OpenCall, key: str, depth: int) -> Reading[bool]:
        """From after its opening tag. `call.parameters` is its own schema."""
        source, closer = call.source, self._closer(key)
        types = value_types.schema_types([call.parameters], call.parameters)
        holds = types & {"array", "object"} if depth < _DEEPEST else frozenset()
        head = (yield from self._read_head(call)) if holds else None
        if (
            head is None
            and holds
            and "string" not in types
            and (yield from comes_next(source, closer))
        ):
            call.emit("[]" if "array" in holds else "{}")
            return (yield from accept(source, closer))
        if head is None:
            value = BareValue(call.emit, types)
            while (
                closed := bool((yield from source.stream(all_but(closer[0]), value.add)))
            ) and not (yield from source.accept(closer)):
                value.add(source.take(1))
            value.finish([], closed=closed or not source.cut)
            return closed
        is_list = "array" in holds and (head[0] == self.item or "object" not in holds)
        call.emit("[" if is_list else "{")
        comma = ""
        while head:
            emit = Prefixed(call.emit, comma if is_list else f'{comma}"{escape(head[0])}": ')
            schema = value_types.inner_schema(call.parameters, None if is_list else head[0])
            inner = replace(call, emit=emit, parameters=schema)
            closed = yield from self._read_element(inner, head[0], depth + 1)
            comma = ", " if emit.used else comma
            head = (yield from self._read_head(call)) if closed else None
        closed = yield from accept(source, closer)
        if closed or not source.exhausted:
            call.emit("]" if is_list else "}")
        return closed
