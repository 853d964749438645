"""Marks the objects in tools' arguments as free in order, and shares out what that may cost."""

from collections.abc import Sequence
from typing import Any

from tokenlane.processors.formats.parameters import ANY_ORDER, Schema, alternatives

# In choices of a grammar's rules, each of which takes about 10 µs to compile.
_OUTER_BUDGET = 10 << 9  # all orders of ten keys; also the most for any one object
_WHOLE_BUDGET = _OUTER_BUDGET * 3 // 2
_MOST_KEYS = 120  # A first mask takes time by the keys that may come next, times the rules.


def in_any_order(schemas: Sequence[Schema]) -> list[Schema]:
    """Copies of simplified schemas. They share one budget, and their outer objects come first."""
    objects: list[Schema] = []
    copies = [_copied(schema, objects) for schema in schemas]
    outer = {
        id(each.get("properties"))
        for schema in copies
        for each in alternatives(schema, schema.get("$defs", {}))
    }
    spent = _share([x for x in objects if id(x["properties"]) in outer], _OUTER_BUDGET)
    _share([x for x in objects if id(x["properties"]) not in outer], _WHOLE_BUDGET - spent)
    return copies


def _copied(schema: Any, objects: list[Schema]) -> Any:
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword in ("properties", "patternProperties", "$defs"):
        if keyword in copy:
            copy[keyword] = {name: _copied(x, objects) for name, x in copy[keyword].items()}
    for keyword in ("anyOf", "prefixItems"):
        if keyword in copy:
            copy[keyword] = [_copied(x, objects) for x in copy[keyword]]
    for keyword in ("items", "additionalProperties"):
        if keyword in copy:
            copy[keyword] = _copied(copy[keyword], objects)
    if 1 < len(copy.get("properties", ())) <= _MOST_KEYS:
        objects.append(copy)
    return copy


def _share(objects: list[Schema], budget: int) -> int:
    """In equal parts, but what a small one does not need goes to the rest. Gives the sum."""
    left = budget
    for place, each in enumerate(sorted(objects, key=lambda x: len(x["properties"]))):
        count = len(each["properties"])
        part = min(count << count - 1, left // (len(objects) - place), _OUTER_BUDGET)
        if part >= 4 * (count - 1):  # the least that allows any other order
            each[ANY_ORDER] = part
            left -= part
    return budget - left
