"""Tools' schemas, for templates that walk them and know only the plainest keywords."""

import json
from functools import cached_property, reduce
from typing import Any

from tokenlane.processors.formats.arguments import dump
from tokenlane.processors.formats.value_types import follow_reference
from tokenlane.processors.templates.profile import UNIONS, Profile

_DEFINITIONS = ("$defs", "definitions")
# References can fan out exponentially. Written out, they may add so much to a tool, in characters.
_GROWTH, _SPARE = 3, 4000
_DEEPEST = 8


def fit_tools(tools: list[dict[str, Any]], profile: Profile) -> list[dict[str, Any]]:
    """Copies, since the grammar goes by the client's own schemas."""
    shows_all = profile.follows_references and not (
        profile.lost_unions or profile.lost_inner_unions
    )
    if shows_all and not profile.needs_tool_descriptions:
        return tools
    return [tool | {"function": _fit_function(tool["function"], profile)} for tool in tools]


def _fit_function(function: dict[str, Any], profile: Profile) -> dict[str, Any]:
    if profile.needs_tool_descriptions:
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        function = function | {key: empty[key] for key in empty if function.get(key) is None}
    if not isinstance(root := function.get("parameters"), dict):
        return function
    flat = _Flattener(root, profile).flatten(root, (), top=True)
    if not profile.follows_references:
        flat = {key: value for key, value in flat.items() if key not in _DEFINITIONS}
    return function | {"parameters": flat}


class _Flattener:
    """Writes references out, and merges unions of objects into one that lists all their keys."""

    def __init__(self, root: dict[str, Any], profile: Profile) -> None:
        self._root, self._profile = root, profile

    @cached_property
    def _room(self) -> int:
        """Most tools have no references, and are not measured."""
        return _GROWTH * len(dump(self._root)) + _SPARE

    def flatten(
        self, schema: Any, within: tuple[str, ...], *, top: bool = False, merging: bool = False
    ) -> Any:
        """`within` are the references that led here. `top`: it describes all the parameters."""
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema and (top or merging or not self._profile.follows_references):
            reference = schema["$ref"]
            if isinstance(target := follow_reference(reference, self._root), dict):
                repeats = reference in within or len(within) == _DEEPEST
                self._room -= 0 if repeats or self._room < 0 else len(dump(target))
                if repeats or self._room < 0:
                    target = {"type": target.get("type", "object")}
                own = {key: value for key, value in schema.items() if key != "$ref"}
                return self.flatten(target | own, (*within, reference), top=top)
        flat, profile = dict(schema), self._profile
        lost = profile.lost_unions if top else profile.lost_inner_unions
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                flat[key] = {name: self.flatten(each, within) for name, each in value.items()}
            elif key in (*UNIONS, "prefixItems") and isinstance(value, list):
                flat[key] = [self.flatten(x, within, top=top, merging=key in lost) for x in value]
            elif key in ("items", "additionalProperties"):
                flat[key] = self.flatten(value, within)
        for key in sorted(lost):
            flat = _merged(flat, key) if isinstance(flat.get(key), list) else flat
        return flat


def _merged(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    """A union of scalars stays, since templates show those or lose no name by it."""
    branches = [x for x in schema[keyword] if isinstance(x, dict) and x.get("type") != "null"]
    own = {key: value for key, value in schema.items() if key != keyword}
    if len(branches) < len(schema[keyword]):
        own["nullable"] = True
    objects = [x for x in branches if isinstance(x.get("properties"), dict)]
    if not objects:
        holding = [x for x in branches if x.keys() & {"items", "enum", "const"}]
        return _described(reduce(_either, holding) | own, branches) if holding else schema
    if len(objects) < len(branches):
        own = _described(own, branches)
    properties = dict(own["properties"]) if isinstance(own.get("properties"), dict) else {}
    for name, value in (item for each in objects for item in each["properties"].items()):
        properties[name] = _either(properties[name], value) if name in properties else value
    demands = [_required(each) for each in objects]
    needs = any if keyword == "allOf" else all
    required = [x for x in properties if x in _required(own) or needs(x in d for d in demands)]
    shared = objects[0] if len(objects) == 1 else {}
    return shared | own | {"type": "object", "properties": properties, "required": required}


def _described(schema: dict[str, Any], branches: list[dict[str, Any]]) -> dict[str, Any]:
    """With the alternatives that no single schema can stand for, in its description."""
    if len(branches) == 1 or all(x.keys() & {"enum", "const"} for x in branches):
        return schema
    return schema | {
        "description": f"{schema.get('description') or ''} One of: {dump(branches)}".lstrip()
    }


def _required(schema: dict[str, Any]) -> list[Any]:
    return schema["required"] if isinstance(schema.get("required"), list) else []


def _either(first: Any, second: Any) -> Any:
    """The key that tells a union's branches apart lists all their values."""
    if all(isinstance(x, dict) and isinstance(x.get("properties"), dict) for x in (first, second)):
        return _merged({"anyOf": [first, second]}, "anyOf")
    listed = [
        [each["const"]] if "const" in each else each.get("enum")
        for each in (first, second)
        if isinstance(each, dict)
    ]
    if len(listed) < 2 or not (isinstance(listed[0], list) and isinstance(listed[1], list)):
        return first
    values = listed[0] + [value for value in listed[1] if value not in listed[0]]
    return {key: value for key, value in first.items() if key != "const"} | {"enum": values}


def plainer(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that failed: it may count on a `type`, a `description` and only strings."""
    return [
        tool | {"function": function | {"parameters": _plain(function.get("parameters") or {})}}
        for tool in tools
        for function in [tool["function"]]
    ]


def _plain(schema: Any) -> dict[str, Any]:
    plain = dict(schema) if isinstance(schema, dict) else {}
    branches = [x for key in UNIONS if isinstance(plain.get(key), list) for x in plain[key]]
    stated = plain.get("type") or [x.get("type") for x in branches if isinstance(x, dict)]
    kinds = [
        x for x in (stated if isinstance(stated, list) else [stated]) if x not in ("null", None)
    ]
    plain["type"] = kinds[0] if kinds else "object" if "properties" in plain else "string"
    plain.setdefault("description", "")
    if not isinstance(plain.get("default", ""), str):
        plain["default"] = json.dumps(plain["default"])
    if plain["type"] == "object":
        listed = plain["properties"] if isinstance(plain.get("properties"), dict) else {}
        plain["properties"] = {name: _plain(each) for name, each in listed.items()}
        plain["required"] = _required(plain)
        plain.setdefault("additionalProperties", True)
    if plain["type"] == "array":
        plain["items"] = _plain(plain.get("items"))
    if isinstance(plain.get("additionalProperties"), dict):
        plain["additionalProperties"] = _plain(plain["additionalProperties"])
    return plain
