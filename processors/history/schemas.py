"""Tools' schemas, for templates that walk them and know only the plainest keywords."""

import json
from typing import Any

from tokenlane.processors.formats.value_types import follow_reference
from tokenlane.processors.templates.profile import Profile

_UNIONS = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_MOST_EXPANSIONS = 200  # in one tool: references can fan out exponentially


def fit_tools(tools: list[dict[str, Any]], profile: Profile) -> list[dict[str, Any]]:
    """Copies, since the grammar goes by the client's own schemas."""
    shows_all = profile.follows_references and profile.shows_unions and profile.shows_inner_unions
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
        self._root, self._profile, self._room = root, profile, _MOST_EXPANSIONS

    def flatten(
        self, schema: Any, within: tuple[str, ...], *, top: bool = False, merging: bool = False
    ) -> Any:
        """`within` are the references that led here. `top`: it describes all the parameters."""
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema and (top or merging or not self._profile.follows_references):
            reference = schema["$ref"]
            if isinstance(target := follow_reference(reference, self._root), dict):
                self._room -= 1
                if reference in within or self._room < 0:
                    target = {"type": target.get("type", "object")}
                own = {key: value for key, value in schema.items() if key != "$ref"}
                return self.flatten(target | own, (*within, reference), top=top)
        flat, profile = dict(schema), self._profile
        merges = not (profile.shows_unions if top else profile.shows_inner_unions)
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                flat[key] = {name: self.flatten(each, within) for name, each in value.items()}
            elif key in (*_UNIONS, "prefixItems") and isinstance(value, list):
                flat[key] = [self.flatten(x, within, top=top, merging=merges) for x in value]
            elif key in ("items", "additionalProperties"):
                flat[key] = self.flatten(value, within)
        for key in _UNIONS if merges else ():
            flat = _merged(flat, key) if isinstance(flat.get(key), list) else flat
        return flat


def _merged(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    """A union of scalars stays, since templates show those or lose no name by it."""
    branches = [x for x in schema[keyword] if isinstance(x, dict) and x.get("type") != "null"]
    own = {key: value for key, value in schema.items() if key != keyword}
    if len(branches) < len(schema[keyword]):
        own["nullable"] = True
    objects = [x for x in branches if isinstance(x.get("properties"), dict)]
    if len(branches) == 1 and not objects and branches[0].keys() & {"items", "enum"}:
        return branches[0] | own
    if not objects:
        return schema
    properties = dict(own["properties"]) if isinstance(own.get("properties"), dict) else {}
    for name, value in (item for each in objects for item in each["properties"].items()):
        properties[name] = _either(properties[name], value) if name in properties else value
    demands = [_required(each) for each in objects]
    needs = any if keyword == "allOf" else all
    required = [x for x in properties if x in _required(own) or needs(x in d for d in demands)]
    shared = objects[0] if len(objects) == 1 else {}
    return shared | own | {"type": "object", "properties": properties, "required": required}


def _required(schema: dict[str, Any]) -> list[Any]:
    return schema["required"] if isinstance(schema.get("required"), list) else []


def _either(first: Any, second: Any) -> Any:
    """The key that tells a union's branches apart lists all their values."""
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
    branches = [x for key in _UNIONS if isinstance(plain.get(key), list) for x in plain[key]]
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
