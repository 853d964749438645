"""Arguments written as one tagged element each, with strings bare and unescaped."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from tokenlane.pipeline.prompt import Span
from tokenlane.processors.formats import value_types
from tokenlane.processors.formats.arguments import Arguments, OpenCall, dump, fixed, unread_member
from tokenlane.processors.formats.bare_values import (
    ANY_KEY,
    STRING,
    BareValue,
    bare_strings,
    other_values,
)
from tokenlane.processors.formats.framing import (
    SLOT,
    accept,
    comes_next,
    framing_grammar,
    read_framing,
    words,
)
from tokenlane.processors.formats.grammar import Grammar, json_value, one_of, sequence
from tokenlane.processors.formats.literals import Prefixed, escape, read_literal
from tokenlane.processors.formats.parameters import Schema, parameter_list
from tokenlane.processors.formats.python_values import python_containers
from tokenlane.processors.formats.source import Emit, Reading, Source, all_but

KEY = "{key}"  # in `after_value`, where the closing tag repeats the key
_CDATA = ("<![CDATA[", "]]>")
_ENTITIES = ("&amp;", "&lt;", "&gt;", "&quot;", "&apos;", "&#34;", "&#39;", "&#x27;")
_WRAPPERS = ("arguments", "parameters", "input")


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(Arguments):
    """Such text has no types of its own, so the tool's schema gives them."""

    before_key: str
    before_value: str
    after_value: str
    padding: str = ""  # a newline on each side of a value that is layout, not data
    before_json: str | None = None  # replaces `before_value` in formats that flag other types
    separator: str = ""  # between two parameters
    open: str = ""  # before the parameters, if there are any
    close: str = ""  # and after them
    cdata: bool = False  # A string may stand in a CDATA section.
    quoted: bool = False  # Strings are JSON too.
    entities: bool = False  # Strings are escaped as in XML.
    python: bool = False  # Lists and objects may be written as Python prints them.

    def framings(self) -> tuple[str, ...]:
        optional = filter(None, (self.before_json, self.separator, self.open, self.close))
        return (self.before_key, self.before_value, self.after_value, *optional)

    def write(self, arguments: dict[str, Any]) -> Iterator[Span]:
        for index, (key, value) in enumerate(arguments.items()):
            kind = value_types.type_name(value)
            opener = self.before_value if kind == "string" else self.before_json
            opener = (opener or self.before_value).replace("{type}", kind)
            yield fixed((self.separator if index else self.open) + self.before_key)
            yield from (Span(key), fixed(opener + self.padding), *self._write_value(value))
            before, repeats_key, after = self.after_value.partition(KEY)
            yield from (fixed(self.padding + before), Span(repeats_key and key), fixed(after))
        yield fixed(self.close if arguments else "")

    def _write_value(self, value: Any) -> Iterator[Span]:
        if self.quoted or not isinstance(value, str):
            yield Span(dump(value))
        elif self.cdata and set(value) & set("<&\n"):
            yield from (fixed(_CDATA[0]), Span(value), fixed(_CDATA[1]))
        else:
            yield Span(html.escape(value) if self.entities else value)

    def grammar(self, schema: Schema, ends: tuple[str, ...]) -> Grammar:
        def parameter(name: str | None, values: list[Schema]) -> Grammar:
            return self._element(name, self._values(name, values, ends))

        listed = parameter_list(schema, parameter, self.separator)
        if not (self.open or self.close):
            return listed
        return one_of(
            sequence(self.open, listed, self.close), None if schema.get("required") else sequence()
        )

    def _element(self, name: str | None, value: Grammar) -> Grammar:
        """`value` includes what stands between it and the key."""
        key = ANY_KEY if name is None else name
        before, repeats_key, after = self.after_value.partition(KEY)
        return sequence(
            self.before_key, key, value, self.padding + before, repeats_key and key, after
        )

    def _values(self, name: str | None, values: list[Schema], ends: tuple[str, ...]) -> Grammar:
        if self.quoted:
            return sequence(self.before_value + self.padding, one_of(*map(json_value, values)))
        # What would end a value early when it is read.
        closer = self.after_value.partition(KEY)[0] if name is None else self._closer(name)
        closers = [closer or self._until_next]
        closers += [y for x in (self.before_key, *ends[:1]) if self.padding for y in words(x)[:1]]
        closers += [_CDATA[0]] if self.cdata else []
        strings = [x for value in values for x in bare_strings(value, closers)]
        if self.cdata:
            held = (x for value in values for x in bare_strings(value, [_CDATA[1]]))
            strings += (sequence(_CDATA[0], x, _CDATA[1]) for x in held)
        others = [
            x for value in values for x in other_values(value, flagged=bool(self.before_json))
        ]
        others += (x for value in values if self.python for x in python_containers(value))
        kinds = ((self.before_value, strings), (self.before_json or self.before_value, others))
        return one_of(
            *(sequence(framing_grammar(x + self.padding), one_of(*ys)) for x, ys in kinds if ys)
        )

    def _closer(self, key: str) -> str:
        return (self.after_value.rstrip() or self.after_value).replace(KEY, key)

    @cached_property
    def _until_next(self) -> str:
        return self.separator + self.before_key

    def begins(self, call: OpenCall) -> Reading[bool]:
        def head() -> Reading[bool]:
            yield from accept(call.source, self.open)
            return (yield from self._read_head(call)) is not None

        if (yield from comes_next(call.source, self.open + self.before_key, *call.ends)):
            return True
        if not words(self.before_key):
            return (yield from call.source.attempt(head(), keep=False))
        return not any(map(words, call.ends))  # Nothing marks the end of a call without arguments.

    def read(self, call: OpenCall) -> Reading[bool]:
        source, seen, comma, closed = call.source, set[str](), "", True
        call.emit("{")
        yield from accept(source, self.open)
        while closed and (head := (yield from self._read_head(call))):
            key, types = head
            yield from source.accept(self.padding)
            value = Prefixed(call.emit, f'{comma}"{escape(key)}": ')
            if not seen and key in _WRAPPERS and self._is_stray(call, key):
                pieces: list[str] = []
                types = types | {"object"}
                closed = yield from self._read_value(call, pieces.append, key, types, seen)
                members = _unwrapped("".join(pieces), call.parameters)
                value.prefix = value.prefix if members is None else comma
                value("".join(pieces) if members is None else members)
            else:
                closed = yield from self._read_value(call, value, key, types, seen | {key})
            comma = ", " if value.used else comma
            seen.add(key)
        yield from accept(source, self.close)
        # Closed by the end of the text, a call may have had more parameters to come.
        if (
            source.cut
            and not (closed and (yield from comes_next(source, *call.ends)))
            and source.ran_out
        ):
            return False
        call.emit("}")
        return closed

    @staticmethod
    def _is_stray(call: OpenCall, key: str) -> bool:
        listed = isinstance(call.parameters, dict) and call.parameters.get("properties")
        return bool(listed) and value_types.declared_types(call.parameters, key) is None

    def _read_key(self, source: Source) -> Reading[str]:
        if not (yield from read_framing(source, self.before_key)):
            return ""
        yield from source.spaces()
        key = yield from source.read(
            all_but('<>"\n' + (self.before_value.strip() or self.before_value)[:1])
        )
        return "" if key.startswith("/") and KEY in self.after_value else key.strip()

    def _read_head(self, call: OpenCall) -> Reading[tuple[str, frozenset[str]] | None]:
        source = call.source
        start = source.hold()
        if not words(self.before_key) and (yield from comes_next(source, self.close, *call.ends)):
            source.rewind(start)
            return None
        yield from accept(source, self.separator)
        key = yield from self._read_key(source)
        # One may begin like the other, and a slot fits any word.
        openers = [self.before_value, *filter(None, [self.before_json])]
        for opener in sorted(openers, key=lambda x: (bool(SLOT.search(x)), -len(x))) if key else ():
            if (yield from accept(source, opener)):
                yield from source.accept(opener[len(opener.rstrip()) :])
                source.release()
                return key, self._types(call, key, flagged=opener != self.before_value)
        source.rewind(start)
        return None

    def _types(self, call: OpenCall, key: str, *, flagged: bool) -> frozenset[str]:
        if flagged:
            return value_types.ANY_TYPE - STRING
        types = value_types.declared_types(call.parameters, key)
        types = types or value_types.undeclared_types(call.parameters)
        return STRING if self.before_json and "string" in types else types

    def _read_value(
        self, call: OpenCall, emit: Emit, key: str, types: frozenset[str], seen: set[str]
    ) -> Reading[bool]:
        source = call.source
        is_text = "string" in types or self.entities
        starts = ("[", "{", '"') if self.quoted else () if is_text else ("[", "{")
        if (yield from comes_next(source, *starts)):
            yield from source.spaces()
            yield from read_literal(source, emit)
            rest: list[str] = []
            closed = yield from self._read_text(call, rest.append, key, seen)
            if (unread := "".join(rest).strip()) and (closed or not source.cut):
                emit(f", {unread_member(unread)}")
            return closed
        if self.cdata and (yield from source.accept(_CDATA[0])):
            value = BareValue(emit, STRING if "string" in types else types)
            closed = yield from self._read_text(call, value.add, key, seen, _CDATA[1])
        else:
            value = BareValue(emit, types - STRING or types if self.quoted else types)
            closed = yield from self._read_text(call, value.add, key, seen)
        listed = value_types.listed_strings(call.parameters, key)
        value.finish(listed, closed=closed or not source.cut)
        return closed

    def _read_text(
        self, call: OpenCall, emit: Emit, key: str, seen: set[str], inner_end: str = ""
    ) -> Reading[bool]:
        source, closer = call.source, inner_end + self._closer(key)
        endings = [closer] if closer else [self._until_next, self.close, *call.ends]
        ordinary = all_but("".join(ending[:1] for ending in endings) + "\n" + "&" * self.entities)
        while (yield from source.stream(ordinary, emit)):
            if (yield from source.attempt(self._read_closer(call, closer, seen))):
                return True
            entity = (yield from source.accept_any(_ENTITIES)) if self.entities else ""
            emit(html.unescape(entity) or source.take(1))
        return False

    def _read_closer(self, call: OpenCall, closer: str, seen: set[str]) -> Reading[bool]:
        """Nothing is escaped, so a closing tag counts only if another tag of the call follows."""
        source = call.source
        padded = bool(self.padding) and (yield from source.accept(self.padding))
        if (yield from source.accept(closer)):
            marked = self._until_next if words(self.before_key) and closer.strip() else ""
            if (yield from comes_next(source, marked, self.close, *call.ends, or_end=True)):
                return True
            if not any(map(words, call.ends)) and closer.strip():
                return True
            return not marked and (yield from self._new_parameter_follows(call, seen))
        if not padded or (yield from source.peek()) != closer[:1]:
            return False
        # Models that pad their values sometimes forget the closing tag.
        return (yield from comes_next(source, self.close + "".join(call.ends))) or (
            yield from self._new_parameter_follows(call, seen)
        )

    def _new_parameter_follows(self, call: OpenCall, seen: set[str]) -> Reading[bool]:
        start = call.source.hold()
        head = yield from self._read_head(call)
        call.source.rewind(start)
        if head is None or head[0] in seen:
            return False
        return value_types.declared_types(call.parameters, head[0]) is not None


def _unwrapped(value: str, parameters: Any) -> str | None:
    """The members of an object that holds the tool's own parameters, as some models wrap them."""
    try:
        decoded = msgspec.json.decode(value)
        decoded = msgspec.json.decode(decoded) if isinstance(decoded, str) else decoded
    except (msgspec.DecodeError, RecursionError):
        return None
    if isinstance(decoded, dict) and all(
        value_types.declared_types(parameters, k) for k in decoded
    ):
        return dump(decoded)[1:-1]
    return None
