"""The two ways to pair a tool's name with its arguments."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from tokenlane.pipeline.prompt import Span
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.arguments import Arguments, JsonArguments, OpenCall, dump, fixed
from tokenlane.processors.formats.framing import (
    SLOT,
    accept,
    comes_next,
    framing_grammar,
    read_framing,
)
from tokenlane.processors.formats.grammar import (
    LAYOUT,
    Grammar,
    json_value,
    optional,
    sequence,
    text,
)
from tokenlane.processors.formats.literals import read_literal
from tokenlane.processors.formats.parameters import Schema
from tokenlane.processors.formats.source import Reading, Source

_GAPS = ("", " ", "\n", "\n  ", "\n    ")


class NeedsObject(Exception):
    """Arguments that are not a JSON object cannot be written in this notation."""


class CallSink(Protocol):
    """Takes a call as a reader finds it."""

    tools: Mapping[str, Any]  # each tool's parameter schema by its name, longest name first

    def start(self, name: str) -> None:
        """From here on there is no going back: the client is told of the call."""

    def arguments(self, text: str) -> None: ...


class Body(ABC):
    """A call between its markers. What `write` gives, `read` reads back and `grammar` allows."""

    def framings(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def write(self, call: ToolCall) -> Iterator[Span]: ...

    @abstractmethod
    def grammar(self, name: str, schema: Schema, ends: tuple[str, ...]) -> tuple[str, Grammar]:
        """The fixed text with which a call of this tool begins, and the rest."""

    def unmarked_openings(self, opening: str, name: str, head: str) -> list[str]:
        """The usual spellings of what shows, with no marker, that a call of this tool has begun."""
        return [opening + gap + head for gap in _GAPS]

    @abstractmethod
    def read(self, source: Source, sink: CallSink, ends: tuple[str, ...]) -> Reading[bool]:
        """False if it breaks off. If that is before `sink.start`, the text was no call."""


@dataclass(frozen=True)
class NamedBody(Body):
    """The name, fixed text, then the arguments."""

    after_name: str
    arguments: Arguments

    def framings(self) -> tuple[str, ...]:
        return (self.after_name, *self.arguments.framings())

    def write(self, call: ToolCall) -> Iterator[Span]:
        yield from (Span(call.name), fixed(self.after_name))
        if isinstance(call.arguments, dict):
            yield from self.arguments.write(call.arguments)
        elif type(self.arguments) is JsonArguments:
            yield Span(call.arguments)
        else:
            raise NeedsObject

    def grammar(self, name: str, schema: Schema, ends: tuple[str, ...]) -> tuple[str, Grammar]:
        head, *slotted = SLOT.split(self.after_name + self.arguments.opening)
        rest = framing_grammar("".join(slotted)) if slotted else None
        return name + head, sequence(rest, self.arguments.grammar(schema, ends))

    def read(self, source: Source, sink: CallSink, ends: tuple[str, ...]) -> Reading[bool]:
        yield from source.spaces()
        first = yield from source.peek()
        for name, parameters in sink.tools.items():
            if name[0] != first:
                continue
            call = OpenCall(source, sink.arguments, parameters, ends)
            if (yield from source.attempt(self._read_head(name, call))):
                sink.start(name)
                return (yield from self.arguments.read(call))
        return False

    def _read_head(self, name: str, call: OpenCall) -> Reading[bool]:
        return (
            (yield from call.source.accept(name))
            and (yield from read_framing(call.source, self.after_name))
            and (yield from self.arguments.begins(call))
        )


@dataclass(frozen=True)
class JsonBody(Body):
    """`{"name": ..., "arguments": ...}`, with the keys in any order."""

    arguments_key: str = "arguments"
    with_id: bool = False

    def write(self, call: ToolCall) -> Iterator[Span]:
        arguments = call.arguments if isinstance(call.arguments, str) else dump(call.arguments)
        tail = f', "id": {dump(call.id)}' if self.with_id else ""
        yield Span(f'{{"name": {dump(call.name)}, "{self.arguments_key}": {arguments}{tail}}}')

    def grammar(self, name: str, schema: Schema, ends: tuple[str, ...]) -> tuple[str, Grammar]:
        tail = optional(framing_grammar(', "id": "{id}"')) if self.with_id else None
        head = f'{{"name": {dump(name)}, "{self.arguments_key}":'
        return head, sequence(optional(text(" ")), json_value(schema), tail, LAYOUT, "}")

    def unmarked_openings(self, opening: str, name: str, head: str) -> list[str]:
        return [
            f'"name":{" " * bool(gap)}{dump(name)},{gap}"{key}":'
            for gap in _GAPS
            for key in ("parameters", "arguments")
        ]

    def read(self, source: Source, sink: CallSink, ends: tuple[str, ...]) -> Reading[bool]:
        if not (yield from read_framing(source, "{")):
            return False
        name = arguments = None
        while name is None or arguments is None:
            if name and (yield from comes_next(source, "}")):
                arguments = "{}"
                break
            key = yield from _read_key(source)
            # Any other key makes this an answer in JSON rather than a call.
            if key not in ("name", "arguments", "parameters", "id", "type"):
                return False
            is_arguments = key in ("arguments", "parameters")
            if is_arguments and name and (yield from source.peek()) == "{":
                break
            if (value := (yield from _read_text(source))) is None:
                return False
            if key == "name" and (name := _string(value)) not in sink.tools:
                return False
            if is_arguments:  # Sometimes they are encoded twice.
                arguments = (
                    _string(value) if value[0] == '"' else value.removeprefix("null")
                ) or "{}"
        assert name is not None
        sink.start(name)
        if arguments is not None:
            sink.arguments(arguments)
        elif not (yield from read_literal(source, sink.arguments)):
            return False
        while (yield from source.attempt(_skip_member(source))):
            pass
        yield from accept(source, ", }")
        yield from accept(source, "}")
        return True


def _read_text(source: Source) -> Reading[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from read_literal(source, pieces.append)) else None


def _read_key(source: Source) -> Reading[str | None]:
    yield from accept(source, ",")
    yield from source.spaces()
    if (yield from source.peek()) not in ('"', "'"):
        return None
    text = yield from _read_text(source)
    if text is None or not (yield from read_framing(source, ":")):
        return None
    yield from source.spaces()
    return _string(text)


def _skip_member(source: Source) -> Reading[bool]:
    return (yield from _read_key(source)) is not None and (
        yield from _read_text(source)
    ) is not None


def _string(text: str) -> str | None:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None
