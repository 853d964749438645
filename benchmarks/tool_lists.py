"""Made-up tools, in the manner of those that MCP servers list."""

import random
from typing import Any

_SERVERS = ["github", "slack", "drive", "jira", "postgres", "calendar", "mail", "browser"]
_VERBS = ["list", "get", "create", "update", "delete", "search", "move", "export"]
_NOUNS = ["issue", "comment", "file", "page", "channel", "user", "event", "label", "row", "draft"]
_FACETS = ["id", "name", "title", "body", "owner", "state", "since", "limit", "path", "tags"]


def made_up_tools(count: int, rng: random.Random) -> list[dict[str, Any]]:
    """With two to eight parameters each. Names and schemas are new for each state of `rng`."""
    tools = []
    for _ in range(count):
        server, verb, noun = map(rng.choice, (_SERVERS, _VERBS, _NOUNS))
        function = {
            "name": f"mcp__{server}__{verb}_{noun}_{rng.getrandbits(24):x}",
            "description": f"{verb.title()} a {noun}.",
            "parameters": _record(rng, rng.randint(2, 8), nested=True),
        }
        tools.append({"type": "function", "function": function})
    return tools


def wide_tool(count: int, rng: random.Random) -> dict[str, Any]:
    """Strict, so that it is compiled before the reply. Two of its parameters are required."""
    names = rng.sample([f"{noun}_{facet}" for noun in _NOUNS for facet in _FACETS], count)
    properties = {name: _value(rng, nested=False) for name in names}
    parameters = {"type": "object", "properties": properties, "required": names[:2]}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}


def _record(rng: random.Random, count: int, *, nested: bool) -> dict[str, Any]:
    names = [f"{rng.choice(_NOUNS)}_{facet}" for facet in rng.sample(_FACETS, count)]
    properties = {name: _value(rng, nested) | {"description": f"The {name}."} for name in names}
    return {"type": "object", "properties": properties, "required": names[: (count + 1) // 2]}


def _value(rng: random.Random, nested: bool) -> dict[str, Any]:
    values: list[dict[str, Any]] = [
        *[{"type": "string"}] * 4,
        {"type": "string", "enum": rng.sample(_VERBS, 3)},
        {"type": "integer", "minimum": 1, "maximum": rng.randint(10, 1000)},
        {"type": "boolean"},
        {"type": "array", "items": {"type": "string"}},
        {"anyOf": [{"type": "number"}, {"type": "null"}]},
    ]
    return _record(rng, 3, nested=False) if nested and rng.random() < 0.1 else rng.choice(values)
