"""Finds components by name and builds them from their YAML options."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import invalidate_caches
from importlib.metadata import Distribution, EntryPoints, entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar

import msgspec

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.faults import explain, suggest
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import Component

PROCESSORS = "tokenlane.processors"
MIDDLEWARE = "tokenlane.middleware"
FORMATS = "tokenlane.formats"
EXECUTORS = "tokenlane.executors"

T = TypeVar("T")
C = TypeVar("C", bound=Component)


@cache
def _entry_points(group: str) -> EntryPoints:
    return entry_points(group=group)


@cache
def installed(group: str, distribution: str | None = None) -> tuple[str, ...]:
    if distribution is None:
        return tuple(sorted(_entry_points(group).names))
    return tuple(
        sorted(Distribution.from_name(distribution).entry_points.select(group=group).names)
    )


def rescan() -> None:
    """Finds plugins that were installed since. Those already imported stay as they are."""
    invalidate_caches()
    _entry_points.cache_clear()
    installed.cache_clear()


def load(group: str, name: str) -> object:
    """What an entry point or a `package.module:Object` names. Imports only that one."""
    if ":" not in name and name not in (known := installed(group)):
        raise ConfigError(f"unknown name `{name}`{suggest(name, known)}; known: {', '.join(known)}")
    try:
        return resolve_name(name) if ":" in name else _entry_points(group)[name].load()
    except (Exception, SystemExit) as error:
        raise ConfigError(f"`{name}` cannot be imported: {error}") from error


def name_of(step: str | type) -> str:
    return step if isinstance(step, str) else step.__name__


def find(group: str, step: str | type, base: type[T]) -> type[T]:
    found, name = load(group, step) if isinstance(step, str) else step, name_of(step)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"`{name}` is no {base.__name__}")
    return found


def build(name: str, component: type[C], options: Mapping[str, Any], model: ModelInfo) -> C:
    with blaming(f"`{name}`"):
        try:
            return component(read_options(component, options), model)
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:
            raise ConfigError(f"it failed to start: {error!r}") from error


def read_options(component: type[Component], options: Mapping[str, Any]) -> Any:
    known = [field.encode_name for field in msgspec.structs.fields(component.options_type)]
    for key in options:
        if key not in known:
            raise ConfigError(f"there is no option `{key}`{suggest(str(key), known)}")
    try:
        return msgspec.convert(options, component.options_type, strict=False)
    except msgspec.ValidationError as error:
        path, cause = explain(error, component.options_type)
        raise ConfigError(f"`{path}`: {cause}" if path else cause) from None


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from error
