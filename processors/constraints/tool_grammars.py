"""A request's tools, read and written into grammars only as far as an executor asks."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from hashlib import blake2b
from threading import Lock
from typing import Any, overload

import msgspec
from cachetools import LRUCache

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.request import TextGrammar
from tokenlane.processors.constraints.argument_order import in_any_order
from tokenlane.processors.constraints.budget import READING_SECONDS, SchemaFault, cpu_budget
from tokenlane.processors.constraints.calls import (
    ANY_OBJECT,
    CallableTool,
    enforced_layouts,
    read_tool,
)
from tokenlane.processors.constraints.content import json_fault
from tokenlane.processors.constraints.size import encode_grammar
from tokenlane.processors.constraints.validation import Validator
from tokenlane.processors.formats.grammar import one_of
from tokenlane.processors.formats.tool_format import ToolFormat, Tools

_MOST_FIRST = 4  # strict tools that are compiled at once, so that a runaway one gets a 400
_LOOSENESS = 3
_CACHE_BYTES = 16 << 20  # of the tools as they were sent


@contextmanager
def refusing(param: str, whose: str = "") -> Iterator[None]:
    """Turns a constraint's fault into the client's error."""
    try:
        yield
    except (SchemaFault, RecursionError) as fault:
        cause = fault if isinstance(fault, SchemaFault) else "it is nested too deeply"
        raise RequestError(f"Invalid `{param}`: {whose}{cause}.", param=param) from None


class ToolReader:
    """Keeps each tool alone, so that a list in which one has changed costs that one."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._known: LRUCache[bytes, tuple[CallableTool, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: min(entry[1], _CACHE_BYTES)
        )

    def read(self, function: dict[str, Any], text: TextGrammar | None, salt: str) -> CallableTool:
        key = blake2b(encoded := msgspec.json.encode((function, text, salt))).digest()
        with self._lock:
            known = self._known.get(key)
        if known is None:
            known = read_tool(function, text), len(encoded)
            with self._lock:
                self._known[key] = known
        return known[0]


class ToolSet:
    """The `ToolGrammars` of one constraint. Only strict tools are read at once, to be refused."""

    def __init__(
        self,
        tools_json: bytes,
        text_grammars: Mapping[str, TextGrammar],
        tool_format: ToolFormat,
        reader: ToolReader,
        salt: str,
        content: bytes | None,
        build: Callable[[Tools], bytes],
    ) -> None:
        """From the tools in JSON: it outlives the request, whose processors may change theirs."""
        given = msgspec.json.decode(tools_json)
        self._functions = functions = {x["function"]["name"]: x["function"] for x in given}
        self._texts = texts = dict(text_grammars)
        self._reader, self._salt, self._layouts = reader, salt, enforced_layouts(tool_format)
        self._build, self._whole = build, lru_cache(8)(self._with_chosen)
        self._cues: dict[str, list[str]] = {}
        self.strict: dict[str, CallableTool] = {}
        self.strict |= {
            n: self._read(n) for n, f in functions.items() if f.get("strict") or n in texts
        }
        self.count, self.content = len(functions), content
        self.first: Sequence[str] = list(self.strict) if len(self.strict) <= _MOST_FIRST else []
        self.grammars = _Built(self._with_all, 1 if len(self.strict) == self.count else _LOOSENESS)

    def cues(self) -> Mapping[str, Sequence[str]]:
        self._cues = self._cues or {
            name: list(dict.fromkeys(cue for layout in self._layouts for cue in layout.cues(name)))
            for name in self._functions
        }
        return self._cues

    def alone(self, name: str) -> Sequence[bytes]:
        def build(place: int) -> bytes:
            with refusing("tools", f"the tool `{name}`: "):
                calls = (x.call_grammar(name, schemas[place])[1] for x in self._layouts)
                return encode_grammar(one_of(*calls))

        return _Built(build, len(schemas := self._schemas(name)))

    def whole(self, chosen: Mapping[str, int]) -> bytes:
        return self._whole(frozenset(chosen.items()))

    def fault_in(self, name: str, arguments: str) -> str | None:
        """For a tool that is not strict: against as much of its schema as is sound."""
        parameters = self._functions.get(name, {}).get("parameters") or {}
        try:
            with cpu_budget(READING_SECONDS):
                validator = Validator(parameters, repair=True)
        except SchemaFault:
            validator = Validator(True)
        return json_fault(arguments, validator)

    def _read(self, name: str) -> CallableTool:
        return self.strict.get(name) or self._reader.read(
            self._functions[name], self._texts.get(name), self._salt
        )

    def _schemas(self, name: str) -> list[Any]:
        schemas = list(self._read(name).schemas)
        # Once the reply has begun it is too late to refuse one, but its call is still checked.
        if name in self.strict and name not in self.first and name not in self._texts:
            schemas.append(ANY_OBJECT)
        distinct = [each for place, each in enumerate(schemas) if each not in schemas[:place]]
        # Each has a budget of its own, so that gaining a tool never narrows what another allowed.
        return [in_any_order([each])[0] for each in distinct]

    def _with_chosen(self, chosen: frozenset[tuple[str, int]]) -> bytes:
        schemas = {name: self._schemas(name)[place] for name, place in chosen}
        return self._build([(name, schemas.get(name)) for name in self._functions])

    def _with_all(self, looseness: int) -> bytes:
        # Each tool has a budget of its own. Those that the list has no time for take any object.
        deadline = time.thread_time() + READING_SECONDS
        schemas = [
            self._read(name).schemas[: looseness + 1][-1]
            if name in self.strict or time.thread_time() < deadline
            else ANY_OBJECT
            for name in self._functions
        ]
        return self._build(list(zip(self._functions, in_any_order(schemas), strict=True)))


class _Built(Sequence[bytes]):
    """Each item is built when it is first read."""

    def __init__(self, build: Callable[[int], bytes], count: int) -> None:
        self._build, self._places = lru_cache(build), range(count)

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, place: int) -> bytes: ...

    @overload
    def __getitem__(self, place: slice) -> Sequence[bytes]: ...

    def __getitem__(self, place: int | slice) -> bytes | Sequence[bytes]:
        if isinstance(place, slice):
            return tuple(map(self._build, self._places[place]))
        return self._build(self._places[place])
