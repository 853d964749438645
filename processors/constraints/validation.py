"""A client's JSON Schema under a real validator, which fetches nothing and cannot run away."""

import copy
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import jsonschema_rs
import regex
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, validators
from jsonschema.exceptions import UnknownType, ValidationError, best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

_SECONDS = 2.0
_MOST_REPAIRS = 50
# A metaschema checks only the keywords of its own draft, and not where a `$ref` leads.
MALFORMED = (AttributeError, TypeError, LookupError, ValueError, UnknownType, regex.error)
_deadline: ContextVar[float] = ContextVar("deadline")


class SchemaFault(Exception):
    """The schema itself is at fault. The message names the place."""


class Validator:
    """Building one raises `SchemaFault` for a schema that is not valid."""

    def __init__(self, schema: Any, *, repair: bool = False) -> None:
        """With `repair`, what is broken is left out instead of refused."""
        dialect = _dialect(schema)
        self.schema = schema = _checked(schema, dialect, repair=repair)
        # Or the library would go back to its own class, without our limits, at `$ref: "#"`.
        bare = (
            {k: v for k, v in schema.items() if k != "$schema"}
            if isinstance(schema, dict)
            else schema
        )
        self._validator = _bounded(dialect)(bare, registry=Registry())

    def fault_in(self, value: Any, schema: Any = None) -> str | None:
        """Why the value is not valid, against the whole schema or against a part of it."""
        validator = self._validator if schema is None else self._validator.evolve(schema=schema)
        _deadline.set(time.monotonic() + _SECONDS)
        try:
            error = best_match(validator.iter_errors(value))
        except (TimeoutError, RecursionError, ArithmeticError, Unresolvable, *MALFORMED) as failure:
            return f"it could not be checked ({type(failure).__name__})"
        return error and f"at {error.json_path}, `{error.validator}` fails: {error.message[:200]}"


def search(pattern: str, text: str) -> bool:
    """Unlike `re`, this has a time limit and lets other threads run."""
    seconds = max(_deadline.get(time.monotonic() + _SECONDS) - time.monotonic(), 0.01)
    return bool(regex.search(pattern, text, timeout=seconds, concurrent=True))


def _dialect(schema: Any) -> Any:
    """Schemas often follow an older draft than they name, or name none."""
    named: Any = Draft202012Validator
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        named = validators.validator_for(schema, default=named)
    candidates = (named, Draft202012Validator, Draft7Validator, Draft4Validator)
    return next((each for each in candidates if _surely_follows(schema, each)), named)


def _surely_follows(schema: Any, dialect: Any) -> bool:
    """Hundreds of times as fast as `jsonschema`, which an agent's tools would wait seconds for."""
    try:
        return bool(_meta_validator(dialect).is_valid(schema))
    except ValueError:  # It has no draft 3, and refuses some values that Python has.
        return bool(dialect(dialect.META_SCHEMA).is_valid(schema))


@cache
def _meta_validator(dialect: Any) -> Any:
    return jsonschema_rs.validator_for(dialect.META_SCHEMA, validate_formats=False, offline=True)


def _first_fault(schema: Any, dialect: Any) -> ValidationError | None:
    if _surely_follows(schema, dialect):
        return None
    fault: ValidationError | None = best_match(dialect(dialect.META_SCHEMA).iter_errors(schema))
    return fault


def _checked(schema: Any, dialect: Any, *, repair: bool) -> Any:
    schema = copy.deepcopy(schema)
    for _ in range(_MOST_REPAIRS):
        if (fault := _first_fault(schema, dialect)) is None:
            return schema
        if not repair:
            raise SchemaFault(f"at {fault.json_path}: {fault.message[:200]}")
        if not fault.absolute_path:
            break
        *steps, last = fault.absolute_path
        holder = schema
        for step in steps:
            holder = holder[step]
        if steps[-1:] == ["properties"]:
            holder[last] = {}
        else:
            del holder[last]
    return {}


@cache
def _bounded(dialect: Any) -> Any:
    def in_time(check: Callable[..., Any]) -> Callable[..., Any]:
        def checking(*arguments: Any) -> Any:
            if time.monotonic() > _deadline.get():
                raise TimeoutError
            return check(*arguments)

        return checking

    ours = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    keywords = {name: in_time(check) for name, check in (dialect.VALIDATORS | ours).items()}
    return validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if search(pattern, key):
                yield from validator.descend(value[key], inner, path=key)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
    patterns = schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in schema.get("properties", ()) and not any(search(p, key) for p in patterns):
            yield from validator.descend(value[key], inner, path=key)
