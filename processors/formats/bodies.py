"""The two ways to pair a tool's name with its arguments."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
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
    words,
)
from tokenlane.processors.formats.grammar import (
    LAYOUT,
    Grammar,
    json_value,
    one_of,
    optional,
    sequence,
    text,
)
from tokenlane.processors.formats.literals import escape, mended, read_literal
from tokenlane.processors.formats.parameters import Schema
from tokenlane.processors.formats.source import Reading, Source

NAME, ARGUMENTS = "{name}", "{arguments}"
_ANY_NAME = re.compile(r"[\w.-]+")
_USUAL_KEYS = ("name", "arguments", "parameters", "id", "type")
_DEEPEST_HELD = 64  # before the name shows a call: text that is none is read again from each line
_GAPS = ("", " ", "\n", "\n  ", "\n    ")


class NeedsObject(Exception):
    """Arguments that are not a JSON object cannot be written in this notation."""


class CallSink(Protocol):
    """Takes a call as a reader finds it."""

    tools: Mapping[str, Any]  # each tool's parameter schema by its name, longest name first

    def start(self, name: str) -> None:
        """From here on there is no going back: the client is told of the call."""

    def arguments(self, text: str) -> None: ...

    def unknown_tool(self) -> None:
        """It was a call, but of a tool that was not offered."""


class Body(ABC):
    """A call between its markers. What `write` gives, `read` reads back and `grammar` allows."""

    @property
    def prelude(self) -> str:
        """The framing with which every call begins, before the text that `grammar` gives."""
        return ""

    def framings(self) -> tuple[str, ...]:
        return ()

    def first_characters(self, names: Iterable[str]) -> str:
        """With which a call of one of these tools may begin."""
        return "{"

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

    after_name: str  # It may hold the name again, as `{name}`.
    arguments: Arguments
    after_arguments: str = ""  # a closing tag that holds `{name}`

    def framings(self) -> tuple[str, ...]:
        return (self.after_name, *self.arguments.framings(), *filter(None, [self.after_arguments]))

    def _ends(self, name: str, ends: tuple[str, ...]) -> tuple[str, ...]:
        return (self.after_arguments.replace(NAME, name),) if self.after_arguments else ends

    def first_characters(self, names: Iterable[str]) -> str:
        return "".join(name[0] for name in names)

    def write(self, call: ToolCall) -> Iterator[Span]:
        for framing in self.after_name.split(NAME):
            yield from (Span(call.name), fixed(framing))
        if isinstance(call.arguments, dict):
            yield from self.arguments.write(call.arguments)
        elif type(self.arguments) is JsonArguments:
            yield Span(call.arguments)
        else:
            raise NeedsObject
        before, repeats_name, after = self.after_arguments.partition(NAME)
        yield from (fixed(before), Span(repeats_name and call.name), fixed(after))

    def grammar(self, name: str, schema: Schema, ends: tuple[str, ...]) -> tuple[str, Grammar]:
        head, *slotted = SLOT.split(self.after_name.replace(NAME, name) + self.arguments.opening)
        rest = framing_grammar("".join(slotted)) if slotted else None
        arguments = self.arguments.grammar(schema, self._ends(name, ends))
        return name + head, sequence(rest, arguments, self.after_arguments.replace(NAME, name))

    def unmarked_openings(self, opening: str, name: str, head: str) -> list[str]:
        if not opening:  # A name alone is no more than a mention.
            return [head] if head.removeprefix(name).strip() else []
        return super().unmarked_openings(opening, name, head)

    def read(self, source: Source, sink: CallSink, ends: tuple[str, ...]) -> Reading[bool]:
        yield from source.spaces()
        first = yield from source.peek()
        for name, parameters in sink.tools.items():
            if name[0] != first:
                continue
            call = OpenCall(source, sink.arguments, parameters, self._ends(name, ends))
            if (yield from source.attempt(self._read_head(name, call))):
                sink.start(name)
                if closed := (yield from self.arguments.read(call)):
                    yield from accept(source, self.after_arguments.replace(NAME, name), or_end=True)
                return closed
        if name := (yield from source.read(_ANY_NAME)):
            call = OpenCall(source, sink.arguments, None, ends)
            if (yield from self._read_after_name(name, call)):
                sink.unknown_tool()
        return False

    def _read_head(self, name: str, call: OpenCall) -> Reading[bool]:
        return (yield from call.source.accept(name)) and (
            yield from self._read_after_name(name, call)
        )

    def _read_after_name(self, name: str, call: OpenCall) -> Reading[bool]:
        if not words(self.after_name) and _ANY_NAME.match((yield from call.source.peek())):
            return False
        framing = self.after_name.replace(NAME, name)
        return (yield from read_framing(call.source, framing)) and (
            yield from self.arguments.begins(call)
        )


@dataclass(frozen=True)
class JsonBody(Body):
    """`{"name": ..., "arguments": ...}`, with the keys in any order."""

    arguments_key: str = "arguments"
    with_id: bool = False
    name_key: str = "name"
    # The object as it is written, with `{name}` before `{arguments}`, if that is not the usual way.
    spelling: str = ""

    @cached_property
    def _parts(self) -> tuple[str, str, str]:
        """The framings before the name, between it and the arguments, and after those."""
        tail = ', "id": "{id}"' if self.with_id else ""
        usual = f'{{"{self.name_key}": "{NAME}", "{self.arguments_key}": {ARGUMENTS}{tail}}}'
        before, _, rest = (self.spelling or usual).partition(NAME)
        between, _, after = rest.partition(ARGUMENTS)
        return before, between, after

    @cached_property
    def _keys(self) -> frozenset[str]:
        return frozenset({*_USUAL_KEYS, *re.findall(r'"([^"]+)"\s*:', "".join(self._parts))})

    @property
    def prelude(self) -> str:
        return "".join(SLOT.split(self._parts[0])[:-1])

    def write(self, call: ToolCall) -> Iterator[Span]:
        arguments = call.arguments if isinstance(call.arguments, str) else dump(call.arguments)
        before, between, after = map(fixed, self._parts)
        yield from (before, Span(escape(call.name)), between, Span(arguments), after)

    def grammar(self, name: str, schema: Schema, ends: tuple[str, ...]) -> tuple[str, Grammar]:
        before, between, after = self._parts
        fixed_part, *slotted = SLOT.split(between.rstrip(" "))
        members = after.removesuffix("}").rstrip()
        indent = after.removesuffix("}")[len(members) :]
        return before.removeprefix(self.prelude) + escape(name) + fixed_part, sequence(
            framing_grammar("".join(slotted)) if slotted else None,
            optional(text(" ")),
            json_value(schema),
            optional(framing_grammar(members)) if members else None,
            one_of(LAYOUT, text(indent)) if indent else LAYOUT,
            "}",
        )

    def unmarked_openings(self, opening: str, name: str, head: str) -> list[str]:
        if self.spelling:
            return [head.lstrip("{ \n")]
        return [
            f'"{self.name_key}":{" " * bool(gap)}{dump(name)},{gap}"{key}":'
            for gap in _GAPS
            for key in dict.fromkeys(("parameters", "arguments", self.arguments_key))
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
            if key not in self._keys:
                return False
            is_arguments = key in ("arguments", "parameters", self.arguments_key)
            if is_arguments and name and (yield from source.peek()) == "{":
                break
            if (value := (yield from _read_text(source))) is None:
                return False
            if key == self.name_key and (name := _string(value)) not in sink.tools:
                if (yield from _read_key(source)) in (
                    "arguments",
                    "parameters",
                    self.arguments_key,
                ):
                    sink.unknown_tool()
                return False
            if is_arguments and (arguments := _as_object(value)) is None:
                return False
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


def _as_object(value: str) -> str | None:
    """Sometimes arguments are encoded twice."""
    value = (_string(value) or "").strip() if value[0] == '"' else value
    if value in ("", "null", "[]"):
        return "{}"
    return mended(value)[0] if value[0] == "{" else None


def _read_text(source: Source) -> Reading[str | None]:
    pieces: list[str] = []
    return (
        "".join(pieces)
        if (yield from read_literal(source, pieces.append, deepest=_DEEPEST_HELD))
        else None
    )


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
