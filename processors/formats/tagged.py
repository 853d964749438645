"""Arguments written as one tagged element each, with strings bare and unescaped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenlane.pipeline.prompt import Span
from tokenlane.processors.formats import value_types
from tokenlane.processors.formats.arguments import Arguments, OpenCall, dump, fixed
from tokenlane.processors.formats.framing import accept, comes_next, read_framing, words
from tokenlane.processors.formats.grammar import (
    TEXT_GRAMMARS,
    Grammar,
    any_text,
    json_value,
    one_of,
    regex,
    sequence,
    text,
)
from tokenlane.processors.formats.literals import escape, read_literal
from tokenlane.processors.formats.parameters import BARE_PATTERN, BARE_START, Schema, parameter_list
from tokenlane.processors.formats.source import Emit, Reading, Source, TrailingSpace, all_but

_KEY = all_but('<>"\n')
_UNTIL_TAG = all_but("<\n")
_STRING = frozenset({"string"})
_DECIDING_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(Arguments):
    """Such text has no types of its own, so the tool's schema gives them."""

    before_key: str
    before_value: str
    after_value: str
    padding: str = ""  # a newline on each side of a value that is layout, not data
    before_json: str | None = None  # replaces `before_value` in formats that flag other types

    def framings(self) -> tuple[str, ...]:
        return (self.before_key, self.before_value, self.after_value)

    def write(self, arguments: dict[str, Any]) -> Iterator[Span]:
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            opener = self.before_value if is_string else self.before_json or self.before_value
            yield from (fixed(self.before_key), Span(key), fixed(opener + self.padding))
            yield Span(value if is_string else dump(value))
            yield fixed(self.padding + self.after_value)

    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        # What would end a value early when it is read.
        closers = [self.after_value]
        closers += [words(x)[0] for x in (self.before_key, *ends[:1]) if self.padding]

        def parameter(name: str | None, values: list[Schema]) -> Grammar:
            strings = [x for value in values for x in _bare_strings(value, closers)]
            others = [x for value in values for x in _other_values(value, bool(self.before_json))]
            return sequence(
                self.before_key,
                regex(r"[\w-]{1,64}") if name is None else name,
                one_of(
                    *(
                        sequence(opener + self.padding, one_of(*choices))
                        for opener, choices in (
                            (self.before_value, strings),
                            (self.before_json or self.before_value, others),
                        )
                        if choices
                    )
                ),
                self.padding + self.after_value,
            )

        return parameter_list(schema, parameter)

    def begins(self, call: OpenCall) -> Reading[bool]:
        return comes_next(call.source, self.before_key, *call.ends)

    def read(self, call: OpenCall) -> Reading[bool]:
        source, seen = call.source, set[str]()
        call.emit("{")
        while head := (yield from self._read_head(call)):
            key, types = head
            call.emit(f'{", " if seen else ""}"{escape(key)}": ')
            seen.add(key)
            yield from source.accept(self.padding)
            if not (yield from self._read_value(call, key, types, seen)):
                return False
        # Closed by the end of the text, a call may have had more parameters to come.
        if source.cut and not (yield from comes_next(source, *call.ends)):
            return False
        call.emit("}")
        return True

    def _read_head(self, call: OpenCall) -> Reading[tuple[str, frozenset[str]] | None]:
        source = call.source
        start = source.hold()
        if (yield from read_framing(source, self.before_key)):
            key = (yield from source.read(_KEY)).strip()
            types = None
            if self.before_json and (yield from accept(source, self.before_json)):
                types = value_types.ANY_TYPE - _STRING
            elif (yield from accept(source, self.before_value)):
                declared = value_types.declared_types(call.parameters, key)
                types = declared or value_types.undeclared_types(call.parameters)
                types = _STRING if self.before_json else types
            if types:
                source.release()
                return key, types
        source.rewind(start)
        return None

    def _read_value(
        self, call: OpenCall, key: str, types: frozenset[str], seen: set[str]
    ) -> Reading[bool]:
        source = call.source
        if "string" not in types and (yield from comes_next(source, "[", "{")):
            yield from source.spaces()
            yield from read_literal(source, call.emit)
            # What follows is no JSON, but is passed on so that the client sees the fault.
            space = TrailingSpace()
            return (yield from self._read_text(call, lambda t: call.emit(space.feed(t)), seen))
        value = _Value(call.emit, types)
        closed = yield from self._read_text(call, value.add, seen)
        value.finish(value_types.listed_strings(call.parameters, key), closed=closed)
        return closed

    def _read_text(self, call: OpenCall, emit: Emit, seen: set[str]) -> Reading[bool]:
        source = call.source
        while (yield from source.stream(_UNTIL_TAG, emit)):
            if (yield from source.attempt(self._read_closer(call, seen))):
                return True
            emit(source.take(1))
        return False

    def _read_closer(self, call: OpenCall, seen: set[str]) -> Reading[bool]:
        """Nothing is escaped, so a closing tag counts only if another tag of the call follows."""
        source = call.source
        padded = bool(self.padding) and (yield from source.accept(self.padding))
        if (yield from source.accept(self.after_value)):
            return (yield from comes_next(source, self.before_key, *call.ends, or_end=True))
        if not padded or (yield from source.peek()) != "<":
            return False
        # Models that pad their values sometimes forget the closing tag.
        return (yield from comes_next(source, "".join(call.ends))) or (
            yield from source.attempt(self._read_new_parameter(call, source, seen), keep=False)
        )

    def _read_new_parameter(self, call: OpenCall, source: Source, seen: set[str]) -> Reading[bool]:
        head = yield from self._read_head(call)
        if head is None or head[0] in seen:
            return False
        return value_types.declared_types(call.parameters, head[0]) is not None


def _bare_strings(schema: Schema, closers: list[str]) -> list[Grammar]:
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
    return [sequence(start, any_text(closers, max_chars=most))]


def _other_values(schema: Schema, flagged: bool) -> list[Grammar]:
    if "enum" in schema:
        return [text(dump(value)) for value in schema["enum"] if not isinstance(value, str)]
    if "type" not in schema:  # Unflagged, any value can be written as text.
        kinds = sorted(value_types.ANY_TYPE - _STRING)
        return [json_value({"anyOf": [{"type": kind} for kind in kinds]})] if flagged else []
    spelled = {"boolean": ("True", "False"), "null": ("None",)}.get(schema["type"], ())
    return [] if schema["type"] == "string" else [json_value(schema), *map(text, spelled)]


class _Value:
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
            is_listed = whole in strings and "string" in self._types
            self._emit(value_types.as_json(whole, _STRING if is_listed else self._types))
        elif closed:
            self._emit('"')
