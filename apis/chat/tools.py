"""A Chat request's tools."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenlane.apis.body import convert, invalid, unsupported


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


def read_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Checked, but otherwise as they came: templates print them."""
    names = set()
    for index, tool in enumerate(tools):
        if tool.get("type", "function") != "function":
            raise unsupported(f"tools[{index}].type", "only `function` tools can be called here")
        name = convert(tool, _Tool, f"tools[{index}]").function.name
        if name in names:
            raise invalid(f"tools[{index}].function.name", "another tool has the same name")
        names.add(name)
    return [{"type": "function", **tool} if "type" not in tool else tool for tool in tools]
