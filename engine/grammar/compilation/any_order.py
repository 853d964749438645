"""Lets the members of marked objects and parameter lists come in any order.

xgrammar's own `any_order` allows missing and repeated keys. So it writes each member's rules, and
those that join the members are replaced.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import xgrammar

from tokenlane.engine.grammar.compilation.orders import Orders
from tokenlane.engine.grammar.compilation.printing import printed

ANY_ORDER, _PLACE = "x-any-order", "x-place"  # as in `processors/formats/parameters.py`

_CHOICE = re.compile(r'\(((?:"(?:\\.|[^"\\])*"|[^()"])+)\)')
_COMMA = re.compile(r"^basic_array_items ::= \(\((.*) basic_any\)\)", re.M)
_GAP = r"(?:gap_in_brackets |whitespace\w*\{0, \d+\} )?"
_OR_EMPTY = re.compile(rf'(::= \(\("{{" {_GAP}(\w+) {_GAP}"}}"\)) \| \("{{" {_GAP}"}}"\)')
_ROOT = re.compile(r"^root ::= \(\((\w+)\)\).*\n", re.M)


def parameter_rules(node: dict[str, Any], lower: Callable[[Any], Any]) -> str | None:
    """For a marked list. None if it must keep its order."""
    notes, members = node[ANY_ORDER], dict(_members(node))
    orders = Orders(len(members), frozenset(notes["required"]), notes["budget"])
    if not orders.groupings:
        return None
    parts = {"type": "sequence", "elements": [lower(members[x]) for x in range(len(members))]}
    tag = {"type": "structural_tag", "format": parts}
    ebnf = printed(xgrammar.Grammar.from_structural_tag(tag))
    (whole,) = _ROOT.findall(ebnf)
    (names,) = re.findall(rf"^{whole} ::= \(\(([\w ]+)\)\)", ebnf, re.M)
    name = "list"
    while f"\n{name}" in f"\n{ebnf}":  # A member may hold a list of its own.
        name += "x"
    rules = orders.rules(name, names.split(), json.dumps(notes["separator"], ensure_ascii=False))
    return _ROOT.sub(f"root ::= {name}\n", ebnf) + rules


def _members(node: dict[str, Any]) -> Iterator[tuple[int, Any]]:
    for part in node.get("elements") or ([node["content"]] if "content" in node else []):
        if _PLACE in part:
            yield part[_PLACE], {key: value for key, value in part.items() if key != _PLACE}
        else:
            yield from _members(part)


class MarkedObjects:
    """Give `schema` to xgrammar, and its EBNF to `reordered`.

    In `schema`, a marked object requires nothing, so that one rule lists all its members as the
    first. A made-up last property shows which rule that is.
    """

    def __init__(self, schema: Any) -> None:
        self._label, text = "~", json.dumps(schema)
        while f'"{self._label}' in text:
            self._label += "~"
        self.found: list[Orders] = []
        self._numbers: dict[str, int] = {}  # Objects that are alike share their rules.
        self.schema = self._labelled(schema) if ANY_ORDER in text else schema

    def reordered(self, ebnf: str) -> str:
        if not self.found:
            return ebnf
        (comma,), filled = _COMMA.findall(ebnf), set()

        def rewrite(rule: re.Match[str]) -> str:
            name, orders = rule[1], self.found[int(rule[2])]
            if orders.required or orders.least:
                filled.add(name)
            # Each choice ends in the rule for the members that follow it.
            members = [x.rpartition(" ")[0] for x in _CHOICE.findall(rule[0])]
            return _object_rules(name, orders, members, comma)

        ebnf = re.sub(rf'^(\w+) ::= .*\("(?:\\")?{self._label}(\d+).*\n', rewrite, ebnf, flags=re.M)
        return _OR_EMPTY.sub(lambda rule: rule[1] if rule[2] in filled else rule[0], ebnf)

    def _labelled(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        result = dict(schema)
        for keyword in schema.keys() & {"properties", "patternProperties", "$defs"}:
            result[keyword] = {name: self._labelled(x) for name, x in schema[keyword].items()}
        for keyword in schema.keys() & {"anyOf", "prefixItems"}:
            result[keyword] = list(map(self._labelled, schema[keyword]))
        for keyword in schema.keys() & {"items", "additionalProperties"}:
            result[keyword] = self._labelled(schema[keyword])
        if ANY_ORDER not in schema or not (orders := _orders_of(schema)):
            return result
        number = self._numbers.setdefault(json.dumps(schema), len(self.found))
        self.found[number : number + 1] = [orders]
        for keyword in ("required", "minProperties", "maxProperties"):
            result.pop(keyword, None)
        result["properties"][f"{self._label}{number}"] = {"type": "null"}
        return result


def _orders_of(schema: dict[str, Any]) -> Orders | None:
    names, required = list(schema["properties"]), set(schema.get("required", ()))
    orders = Orders(
        len(names),
        frozenset(place for place, name in enumerate(names) if name in required),
        schema[ANY_ORDER],
        schema.get("minProperties", 0),
        schema.get("maxProperties"),
    )
    if orders.counts_members:
        # Undeclared members are not counted, and where nothing fits, xgrammar says why.
        fits = orders.most is None or orders.most >= max(len(required), 1)
        if schema["additionalProperties"] is not False or orders.least > len(names) or not fits:
            return None
    return orders if orders.groupings else None


def _object_rules(name: str, orders: Orders, members: list[str], comma: str) -> str:
    """After the declared members comes the made-up one, and then any undeclared one."""
    declared, undeclared = members[: orders.count], members[orders.count + 1 :]
    if not undeclared:
        return orders.rules(name, declared, comma)
    before, after = f"{name}_before{{0, -1}}", f"{name}_after{{0, -1}}"
    alone = "" if orders.required else f" | {name}_other {after}"
    return (
        f"{name} ::= {before} {name}_declared {after}{alone}\n"
        f"{name}_other ::= {undeclared[0]}\n"
        f"{name}_before ::= {name}_other {comma}\n"
        f"{name}_after ::= {comma} {name}_other\n"
    ) + orders.rules(f"{name}_declared", declared, f"{comma} {before}")
