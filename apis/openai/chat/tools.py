"""A Chat request's tools."""

import logging
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.pipeline.request import OutputOptions

logger = logging.getLogger(__name__)


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Allowed(Struct):
    tools: Annotated[list[_Tool], Meta(min_length=1)]
    mode: Literal["auto", "required"] = "auto"


def apply_tool_choice(
    choice: str | dict[str, Any], tools: list[dict[str, Any]], output: OutputOptions
) -> None:
    by_name = {tool["function"]["name"]: tool for tool in tools}
    if isinstance(choice, str):
        if choice not in ("auto", "none", "required", "any"):  # `any` is Mistral's `required`.
            raise invalid("tool_choice", "it must be `auto`, `none`, `required` or an object")
        names, output.must_call = (
            [] if choice == "none" else list(by_name),
            choice not in ("auto", "none"),
        )
    elif choice.get("type") == "allowed_tools":
        allowed = convert(
            choice.get("allowed_tools", choice), _Allowed, "tool_choice.allowed_tools"
        )
        names, output.must_call = (
            [t.function.name for t in allowed.tools],
            allowed.mode == "required",
        )
    else:
        names, output.must_call = [convert(choice, _Tool, "tool_choice").function.name], True
        output.parallel_tool_calls = False
    if unknown := [name for name in names if name not in by_name]:
        raise invalid("tool_choice", f"`tools` has no function `{unknown[0]}`")
    if output.must_call and not names:
        raise invalid("tool_choice", "it requires a call, but there are no `tools`")
    output.only_these_tools = choice == "none" or not isinstance(choice, str)
    output.tools = [by_name[name] for name in dict.fromkeys(names)]


def read_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The functions, checked but otherwise as they came: templates print them."""
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        kind = tool.get("type", "function")
        if kind == "custom":
            raise unsupported(f"tools[{index}].type", "custom tools work in /v1/responses")
        if kind != "function":
            logger.warning("Left out a tool that cannot run here: %.60r", kind)
            continue
        name = convert(tool, _Tool, f"tools[{index}]").function.name
        if name in functions:
            raise invalid(f"tools[{index}].function.name", "another tool has the same name")
        functions[name] = tool if "type" in tool else {"type": "function", **tool}
    return list(functions.values())


def read_functions(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The legacy `functions`, as tools."""
    tools: dict[str, dict[str, Any]] = {}
    for index, function in enumerate(functions):
        if (name := convert(function, _Function, f"functions[{index}]").name) in tools:
            raise invalid(f"functions[{index}].name", "another function has the same name")
        tools[name] = {"type": "function", "function": function}
    return list(tools.values())


def apply_function_call(
    choice: str | dict[str, Any], tools: list[dict[str, Any]], output: OutputOptions
) -> None:
    """The legacy `tool_choice`."""
    if isinstance(choice, dict):
        name = convert(choice, _Function, "function_call").name
        if all(tool["function"]["name"] != name for tool in tools):
            raise invalid("function_call", f"`functions` has no function `{name}`")
        choice = {"function": choice}
    apply_tool_choice(choice, tools, output)
