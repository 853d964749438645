"""A Responses request's tools, flattened into the plain functions that models know."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.apis.openai.chat.tools import apply_tool_choice
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import OutputOptions, TextGrammar

logger = logging.getLogger(__name__)

_Name = Annotated[str, Meta(min_length=1, max_length=128)]

_CALLABLE = ("function", "custom")
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Format(Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(Struct):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None
    tools: list[dict[str, Any]] = []


class _Named(Struct):
    name: str
    namespace: str | None = None


class _Allowed(Struct):
    tools: list[dict[str, Any]]
    mode: Literal["auto", "required"] = "auto"


class Origin(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None
    custom: bool


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Tools:
    """Remembers where each function came from, so that its calls get their own shape back."""

    def __init__(self, given: Sequence[Json], added: Sequence[Json]) -> None:
        """`added` are the tools of `additional_tools` items. Of two alike, `given` wins."""
        self.origins: dict[str, Origin] = {}
        self._functions: dict[str, Json] = {}
        self._grammars: dict[str, TextGrammar] = {}
        self._left_out: set[str] = set()
        for tool in added:
            self._add(tool, "input", None)
        echoed = (self._add(tool, f"tools[{index}]", None) for index, tool in enumerate(given))
        self.echo = [tool for tool in echoed if tool]
        if self._left_out:
            logger.warning("Left out tools that cannot run here: %.200r", sorted(self._left_out))

    @property
    def functions(self) -> list[Json]:
        return [{"type": "function", "function": function} for function in self._functions.values()]

    def choose(self, choice: str | Json, functions: list[Json], output: OutputOptions) -> None:
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = convert(choice, _Allowed, "tool_choice")
            named = [self._named(tool) for tool in allowed.tools if tool.get("type") in _CALLABLE]
            choice = {"type": "allowed_tools", "mode": allowed.mode, "tools": named}
            choice = choice if named or allowed.mode == "required" else "none"
        elif isinstance(choice, dict):
            if choice.get("type") not in _CALLABLE:
                raise unsupported(
                    "tool_choice", f"the tool `{choice.get('type')!s:.60}` cannot run here"
                )
            choice = self._named(choice)
        apply_tool_choice(choice, functions, output)
        output.text_grammars = self._grammars

    def _named(self, choice: Json) -> Json:
        named = convert(choice, _Named, "tool_choice")
        name = flat_name(named.name, named.namespace)
        alike = [flat for flat, origin in self.origins.items() if origin.name == name]
        return {"function": {"name": alike[0] if len(alike) == 1 else name}}

    def _add(self, given: Json, at: str, space: _Tool | None) -> Json | None:
        """Returns it as the response shows it."""
        kind = given.get("type", "function")
        if kind not in (*_CALLABLE, "namespace"):
            self._left_out.add(str(kind))
            return None
        tool = convert(given, _Tool, at)
        if kind == "namespace":
            inner = (self._add(x, f"{at}.tools[{i}]", tool) for i, x in enumerate(tool.tools))
            return given | {"description": tool.description or "", "tools": [x for x in inner if x]}
        origin = Origin(tool.name, space.name if space else None, kind == "custom")
        name = flat_name(origin.name, origin.namespace)
        if self.origins.setdefault(name, origin) != origin:
            raise invalid(f"{at}.name", f"another tool is also called `{name}`")
        notes = [space.description if space else None, tool.description]
        self._grammars.pop(name, None)
        if origin.custom and tool.format and tool.format.type == "grammar":
            syntax, definition = tool.format.syntax, tool.format.definition
            if not definition.strip():
                raise invalid(f"{at}.format.definition", "it is empty")
            self._grammars[name] = TextGrammar(syntax, definition)
            notes.append(f"The input must match this {syntax} grammar:\n{definition}")
        function = {
            "name": name,
            "description": "\n".join(filter(None, notes)) or None,
            "parameters": _TEXT_INPUT if origin.custom else tool.parameters,
            "strict": tool.strict,
        }
        self._functions[name] = {key: value for key, value in function.items() if value is not None}
        if origin.custom:
            return given
        shown = {
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": bool(tool.strict),
        }
        return given | {"type": "function", **shown}
