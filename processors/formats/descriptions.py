"""Formats as plain data, which `check` prints and a deployment file may hold."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar, get_type_hints

import msgspec

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.faults import suggest
from tokenlane.processors.formats.arguments import JsonArguments, KeywordArguments
from tokenlane.processors.formats.bodies import JsonBody, NamedBody
from tokenlane.processors.formats.gemma import GemmaArguments
from tokenlane.processors.formats.nested import NestedArguments
from tokenlane.processors.formats.tagged import TaggedArguments
from tokenlane.processors.formats.tool_format import Layout

T = TypeVar("T")

DESCRIBED = "described"

# The keys whose value is one of several kinds.
_KINDS: dict[str, dict[str, type]] = {
    "body": {"json": JsonBody, "named": NamedBody},
    "arguments": {
        "json": JsonArguments,
        "keywords": KeywordArguments,
        "tags": TaggedArguments,
        "nested_tags": NestedArguments,
        "delimited": GemmaArguments,
    },
}
_KIND_OF = {kind: name for kinds in _KINDS.values() for name, kind in kinds.items()}


def describe(value: Any) -> Any:
    """Without its name, and without what has its default."""
    if isinstance(value, tuple):
        return list(map(describe, value))
    if not is_dataclass(value):
        return value
    given = {x.name: getattr(value, x.name) for x in fields(value) if x.name != "name"}
    defaults = {x.name: x.default for x in fields(value)}
    kind = {"kind": _KIND_OF[type(value)]} if type(value) in _KIND_OF else {}
    return kind | {key: describe(x) for key, x in given.items() if x != defaults[key]}


def from_description(description: Mapping[str, Any], kind: type[T]) -> T:
    return _build({**description, "name": DESCRIBED}, kind, "format")


def _build(given: Any, kind: type[T], at: str) -> T:
    if not isinstance(given, Mapping):
        raise ConfigError(f"`{at}` must be a mapping")
    known, hints = {x.name: x for x in fields(kind)}, get_type_hints(kind)  # type: ignore[arg-type]
    for key in given.keys() - known.keys():
        raise ConfigError(f"`{at}` has no key `{key}`{suggest(str(key), list(known))}")
    for key in (
        key for key, x in known.items() if x.default is MISSING and not given.keys() & {key}
    ):
        raise ConfigError(f"`{at}.{key}` is required")
    return kind(**{key: _value(x, hints[key], f"{at}.{key}") for key, x in given.items()})


def _value(given: Any, hint: Any, at: str) -> Any:
    if kinds := _KINDS.get(at.rpartition(".")[2]):
        name = given.get("kind") if isinstance(given, Mapping) else None
        if not isinstance(name, str) or name not in kinds:
            raise ConfigError(f"`{at}.kind` must be one of: {', '.join(kinds)}")
        return _build({key: x for key, x in given.items() if key != "kind"}, kinds[name], at)
    if hint == tuple[Layout, ...]:
        if not (isinstance(given, list) and given):
            raise ConfigError(f"`{at}` must be a list of layouts")
        return tuple(_build(each, Layout, f"{at}[{i}]") for i, each in enumerate(given))
    try:
        return msgspec.convert(given, hint, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"`{at}`: {error}") from None
