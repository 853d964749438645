"""The notations for a call's arguments. Each can write them, and read them as a JSON stream."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenlane.pipeline.prompt import Span
from tokenlane.processors.formats.framing import accept, comes_next
from tokenlane.processors.formats.grammar import (
    Grammar,
    json_value,
    one_of,
    regex,
    sequence,
)
from tokenlane.processors.formats.literals import Dialect, Prefixed, escape, read_literal
from tokenlane.processors.formats.parameters import Schema, parameter_list
from tokenlane.processors.formats.python_values import in_python
from tokenlane.processors.formats.source import Emit, Reading, Source, all_but

INCOMPLETE = "incomplete_arguments"
_KEYWORD = all_but("=(),'\"\n")


def fixed(text: str) -> Span:
    return Span(text, trusted=True)


dump = json.JSONEncoder(ensure_ascii=False).encode


def unread_member(text: str) -> str:
    """Of a JSON object: what could not be read of a call's arguments."""
    return f'"{INCOMPLETE}": {dump(text)}'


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
        """False if they break off. They are valid JSON even then, unless the limit cut them."""


@dataclass(frozen=True)
class JsonArguments(Arguments):
    """`{"k": 1}`"""

    dialect: ClassVar[Dialect] = "json"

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
        return (yield from self._read_object(call))

    def _read_object(self, call: OpenCall) -> Reading[bool]:
        return read_literal(call.source, call.emit, self.dialect)


@dataclass(frozen=True)
class KeywordArguments(Arguments):
    """`(k='v', n=1)`. Not read with Python's parser: legal names such as `a-b` would fail it."""

    separator: str = ", "

    opening = "("

    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        def parameter(name: str | None, values: list[Schema]) -> Grammar:
            key = regex(r"[A-Za-z_]\w{0,63}") if name is None else name
            spellings = (x for value in values for x in (json_value(value), *in_python(value)))
            return sequence(key, "=", one_of(*spellings))

        return sequence(parameter_list(schema, parameter, self.separator), ")")

    def write(self, arguments: dict[str, Any]) -> Iterator[Span]:
        yield Span(
            "(" + self.separator.join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
        )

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
        while not (closed := (yield from accept(source, ")"))):
            yield from source.spaces()
            start = source.hold()
            key = (yield from source.read(_KEYWORD)).strip()
            if not key or not (yield from accept(source, "=")):
                source.rewind(start)
                break
            source.release()
            yield from source.spaces()
            value = Prefixed(call.emit, f'{comma}"{escape(key)}": ')
            if not (yield from read_literal(source, value, "python")):
                break
            yield from accept(source, ",")
            comma = ", "
        if closed or not source.exhausted:
            call.emit("}")
        return closed
