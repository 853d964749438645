"""A client's JSON Schema under a real validator, which fetches nothing and cannot run away."""

from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

import regex
from jsonschema import validators
from jsonschema.exceptions import UnknownType, ValidationError, best_match
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from tokenlane.processors.constraints.budget import OutOfTime, SchemaFault, check_time, cpu_budget
from tokenlane.processors.constraints.metaschema import checked
from tokenlane.processors.constraints.safe_regex import search

_SECONDS = 2.0
# A metaschema checks only the keywords of its own draft, and not where a `$ref` leads.
MALFORMED = (AttributeError, TypeError, LookupError, ValueError, UnknownType, regex.error)
_running: ContextVar["Validator"] = ContextVar("running")


class Validator:
    """Building one raises `SchemaFault` for a schema that is not valid."""

    def __init__(self, schema: Any, *, repair: bool = False) -> None:
        """With `repair`, what is broken is left out instead of refused."""
        self.schema, dialect = checked(schema, repair=repair)
        try:
            self._validator = _bounded(dialect)(self.schema, registry=Registry())
        except MALFORMED:
            raise SchemaFault("its `$id` is malformed") from None

    @cached_property
    def resolver(self) -> Any:
        return Registry().resolver_with_root(Resource.from_contents(self.schema, DRAFT202012))

    def fault_in(self, value: Any) -> str | None:
        """Why the value is not valid."""
        try:
            with cpu_budget(_SECONDS):
                return self.fault_under(self.schema, value)
        except SchemaFault as failure:
            return f"it could not be checked ({type(failure).__name__})"

    def fault_under(self, part: Any, value: Any) -> str | None:
        """The same for a part of the schema, in the caller's budget."""
        validator = self._validator if part is self.schema else self._validator.evolve(schema=part)
        running = _running.set(self)
        try:
            error = best_match(validator.iter_errors(value))
        except TimeoutError:
            raise OutOfTime("a pattern in it cannot be matched within the time limit") from None
        except (RecursionError, ArithmeticError, Unresolvable, *MALFORMED) as failure:
            return f"it could not be checked ({type(failure).__name__})"
        except BaseException as failure:
            # jsonschema's Rust maps panic if the stack runs out in them. No module has the class.
            if type(failure).__name__ != "PanicException":
                raise
            return "it could not be checked (RecursionError)"
        finally:
            _running.reset(running)
        return error and f"at {error.json_path}, `{error.validator}` fails: {error.message[:200]}"


@cache
def _bounded(dialect: Any) -> Any:
    def in_time(check: Callable[..., Any]) -> Callable[..., Any]:
        def checking(*arguments: Any) -> Any:
            check_time()
            return check(*arguments)

        return checking

    # The library's own use `re`, which holds the GIL, take quadratic time, or divide floats.
    ours = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "unevaluatedProperties": _unevaluated_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    }
    keywords = {name: in_time(ours.get(name, own)) for name, own in dialect.VALIDATORS.items()}
    bounded = validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
    evolve = bounded.evolve

    def stay_bounded(validator: Any, **changes: Any) -> Any:
        """At a `$schema`, the library would go back to its own class."""
        check_time()
        if isinstance(schema := changes.get("schema"), dict) and "$schema" in schema:
            changes["schema"] = {key: x for key, x in schema.items() if key != "$schema"}
        return evolve(validator, **changes)

    bounded.evolve = stay_bounded
    return bounded


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if search(pattern, key):
                yield from validator.descend(value[key], inner, path=key)


def _undeclared(value: dict[str, Any], schema: Any) -> list[str]:
    names, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    return [key for key in value if key not in names and not any(search(p, key) for p in patterns)]


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
    for key in _undeclared(value, schema) if isinstance(value, dict) else ():
        yield from validator.descend(value[key], inner, path=key)


def _unevaluated_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
    def holds(part: Any) -> bool:
        return next(validator.descend(value, part), None) is None

    left = dict(value) if isinstance(value, dict) else {}
    pending: list[Any] = [{key: x for key, x in schema.items() if key != "unevaluatedProperties"}]
    while pending and left:
        check_time()
        if not isinstance(each := pending.pop(), dict):
            continue
        if "additionalProperties" in each or "unevaluatedProperties" in each:
            return
        left = {key: left[key] for key in _undeclared(left, each)}
        pending += filter(holds, (*each.get("anyOf", ()), *each.get("oneOf", ())))
        pending += each.get("allOf", ())
        pending += [x for key, x in each.get("dependentSchemas", {}).items() if key in value]
        if "if" in each:
            pending += [each["if"], each.get("then")] if holds(each["if"]) else [each.get("else")]
        references = (each[key] for key in ("$ref", "$dynamicRef", "$recursiveRef") if key in each)
        pending += [_running.get().resolver.lookup(target).contents for target in references]
    for key in left:
        for error in validator.descend(value[key], inner, path=key):
            yield ValidationError(f"{key!r} is not allowed: {error.message}")


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> Iterator[Any]:
    if wanted and isinstance(value, list) and len(set(map(_comparable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _comparable(value: Any) -> Hashable:
    """In JSON, 1.0 is 1 and true is not."""
    check_time()
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """In decimals, as they were written: 19.99 is a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")
