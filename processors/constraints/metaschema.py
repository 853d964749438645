"""Checks a schema against its draft, a subschema at a time, so that no single step is long."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jsonschema_rs
import msgspec
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, validators
from jsonschema.exceptions import ValidationError, best_match

from tokenlane.processors.constraints.budget import SchemaFault, check_time

_MOST_SUBSCHEMAS = 100_000
_MOST_REPAIRS = 50  # of one keyword
_MOST_EXPLAINED = 2000  # bytes. `jsonschema` words faults well, but is hundreds of times as slow.
_HOLD_SCHEMAS = {  # one, or a list of them
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "contentSchema"),
    *("else", "if", "items", "not", "oneOf", "prefixItems", "propertyNames", "then"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_NAME_SCHEMAS = {
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependencies", "dependentSchemas"),
}
_NOT_SCHEMAS = ("const", "default", "enum", "examples")
_FLAGGED_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}  # in draft 4

_Path = tuple[str | int, ...]


@dataclass(slots=True)
class _Node:
    """A subschema. Its `shell` has an empty stand-in for each one inside it."""

    given: dict[str, Any]
    parent: "_Node | None" = None
    steps: _Path = ()
    under: frozenset[Any] = frozenset()  # the keywords that lead to it
    stand_in: dict[str, Any] = field(default_factory=dict)
    shell: dict[str, Any] = field(default_factory=dict)

    def path(self) -> _Path:
        return (*self.parent.path(), *self.steps) if self.parent else ()


def checked(schema: Any, *, repair: bool) -> tuple[Any, Any]:
    """A copy, and its draft's validator class. With `repair`, what is broken is left out."""
    if not isinstance(schema, dict):
        if not (isinstance(schema, bool) or repair):
            raise SchemaFault(f"at $: {schema!r:.100} is not of type 'object', 'boolean'")
        return schema if isinstance(schema, bool) else {}, Draft202012Validator
    named: Any = Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        try:
            named = validators.validator_for(schema, default=named)
        except ValueError:
            raise SchemaFault("its `$schema` is not a URI") from None
    nodes = _taken_apart(schema)
    # Schemas often follow an older draft than they name, or name none.
    for dialect in dict.fromkeys((named, Draft202012Validator, Draft7Validator, Draft4Validator)):
        if not next(_broken(nodes, dialect), None):
            break
    else:
        for node in _broken(nodes, dialect := named):
            _mend(node, dialect, repair=repair)
    for node in nodes:
        node.stand_in.update(node.shell)
    return nodes[0].stand_in, dialect


def _taken_apart(schema: dict[str, Any]) -> list[_Node]:
    nodes = [_Node(schema)]

    def stand_in(value: Any, parent: _Node, *steps: str | int) -> Any:
        if not isinstance(value, dict):
            return copy.deepcopy(value)
        if len(nodes) == _MOST_SUBSCHEMAS:
            raise SchemaFault(f"it has more than the limit of {_MOST_SUBSCHEMAS} subschemas")
        under = parent.under if steps[0] in parent.under else parent.under | {steps[0]}
        nodes.append(_Node(value, parent, steps, under))
        return nodes[-1].stand_in

    for node in nodes:
        check_time()
        for key, value in node.given.items():
            if key in _NAME_SCHEMAS and isinstance(value, dict):
                node.shell[key] = {name: stand_in(x, node, key, name) for name, x in value.items()}
            elif key in _HOLD_SCHEMAS and isinstance(value, list):
                node.shell[key] = [stand_in(x, node, key, i) for i, x in enumerate(value)]
            elif key in _HOLD_SCHEMAS:
                node.shell[key] = stand_in(value, node, key)
            else:
                node.shell[key] = copy.deepcopy(value)
    return nodes


def _broken(nodes: list[_Node], dialect: Any) -> Iterator[_Node]:
    known = _known_keywords(dialect)
    return (node for node in nodes if node.under <= known and not _follows(node.shell, dialect))


def _mend(node: _Node, dialect: Any, *, repair: bool) -> None:
    for keyword in list(node.shell):
        for attempt in range(_MOST_REPAIRS, -1, -1):
            if not (faults := list(_faults(node.shell, keyword, dialect, every=repair))):
                break
            for path, message in faults:
                if not repair:
                    place = ValidationError("", path=(*node.path(), *path)).json_path
                    raise SchemaFault(f"at {place:.500}: {message:.200}")
                if attempt:
                    _leave_out(node.shell, path)
        else:
            del node.shell[keyword]


def _faults(
    shell: dict[str, Any], keyword: str, dialect: Any, *, every: bool
) -> Iterator[tuple[_Path, str]]:
    """At most one for the keyword, or with `every`, for each name in it."""
    whole = {key: shell[key] for key in (keyword, _FLAGGED_BOUNDS.get(keyword)) if key in shell}
    if keyword not in shell or _follows(whole, dialect):
        return
    parts: list[tuple[_Path, Any]] = [((keyword,), whole)]
    if keyword in _NAME_SCHEMAS and isinstance(named := shell[keyword], dict):
        parts = [((keyword, name), {keyword: {name: named[name]}}) for name in named]
    for path, part in parts:
        if _follows(part, dialect):
            continue
        fault = _explained(part, dialect) if _is_small(part) else None
        message = fault.message if fault else "its draft does not allow this value"
        yield (tuple(fault.absolute_path) if fault else ()) or path, message
        if not every:
            return


def _leave_out(holder: Any, path: _Path) -> None:
    *steps, last = path
    for step in steps:
        holder = holder[step]
    if steps == ["properties"]:
        holder[last] = {}
    else:
        del holder[last]


def _follows(shell: dict[str, Any], dialect: Any) -> bool:
    check_time()
    # Only the type of these matters. Draft 4 would compare all the values with each other.
    brief = shell | {k: shell[k][:1] for k in _NOT_SCHEMAS if isinstance(shell.get(k), list)}
    if any(map(_is_long_and_wrong, _lists_of_names(shell))):
        return False
    try:
        return bool(_meta_validator(dialect).is_valid(brief))
    except ValueError:  # It has no draft 3, and refuses some values that Python has.
        parts = ({key: value} for key, value in brief.items() if key not in _FLAGGED_BOUNDS)
        return not any(_explained(part, dialect) for part in parts if _is_small(part))


def _lists_of_names(shell: dict[str, Any]) -> Iterator[Any]:
    yield from (shell.get("required"), shell.get("type"))
    for keyword in ("dependencies", "dependentRequired"):
        if isinstance(needs := shell.get(keyword), dict):
            yield from needs.values()


def _is_long_and_wrong(names: Any) -> bool:
    """`jsonschema_rs` would compare long numbers in it with each other, holding the GIL."""
    return isinstance(names, list) and len(names) > 100 and set(map(type, names)) != {str}


def _is_small(part: Any) -> bool:
    return len(msgspec.json.encode(part)) <= _MOST_EXPLAINED


def _explained(part: Any, dialect: Any) -> ValidationError | None:
    check_time()
    fault: ValidationError | None = best_match(dialect(dialect.META_SCHEMA).iter_errors(part))
    return fault


@cache
def _known_keywords(dialect: Any) -> set[str]:
    """A draft says nothing of what stands under a keyword that it does not have."""
    return {key for key in _HOLD_SCHEMAS | _NAME_SCHEMAS if not _follows({key: 0}, dialect)}


@cache
def _meta_validator(dialect: Any) -> Any:
    return jsonschema_rs.validator_for(dialect.META_SCHEMA, validate_formats=False, offline=True)
