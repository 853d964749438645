"""Finds components by name and builds them from their YAML options."""

import difflib
from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar

import msgspec

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import Component

PROCESSORS = "tokenlane.processors"
EXECUTORS = "tokenlane.executors"

T = TypeVar("T")
C = TypeVar("C", bound=Component)


def find(group: str, name: str, base: type[T]) -> type[T]:
    """The class that an entry point or a `package.module:Object` names. Imports only that one."""
    installed = entry_points(group=group)
    if ":" not in name and name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise ConfigError(f"unknown name `{name}`{suggest(name, installed.names)}; known: {known}")
    try:
        found = resolve_name(name) if ":" in name else installed[name].load()
    except Exception as error:
        raise ConfigError(f"`{name}` cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"`{name}` is not an {base.__name__}")
    return found


def build(name: str, component: type[C], options: Mapping[str, Any], model: ModelInfo) -> C:
    known = [field.encode_name for field in msgspec.structs.fields(component.options_type)]
    for key in options:
        if key not in known:
            raise ConfigError(f"`{name}` has no option `{key}`{suggest(str(key), known)}")
    try:
        return component(msgspec.convert(options, component.options_type), model)
    except (msgspec.ValidationError, ConfigError) as error:
        raise ConfigError(f"`{name}`: {error}") from error


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean `{close[0]}`?)" if close else ""
