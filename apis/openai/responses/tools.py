"""A Responses request's tools, flattened into the plain functions that models know."""

import logging
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.apis.openai.chat.tools import apply_tool_choice
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import OutputOptions, TextGrammar

logger = logging.getLogger(__name__)

_Name = Annotated[str, Meta(min_length=1, max_length=128)]

SEARCH = "tool_search"
FOUND_TOOLS = "found_tools"  # the type of what a compaction keeps of a search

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


class _Reference(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class _Entry(Struct, omit_defaults=True):
    definition: dict[str, Any] | None = None
    reference: _Reference | None = None


class ToolUpdate(Struct, omit_defaults=True):
    """What a `configuration_update` item does to the tools."""

    add: list[_Entry] | None = None
    remove: list[_Reference] | None = None
    replace: list[_Entry] | None = None


class Origin(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None
    type: str


_SEARCH_ORIGIN = Origin(SEARCH, None, SEARCH)  # It yields its name to any other tool.


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def tool_names(tools: Any, namespace: str | None = None) -> Iterator[str]:
    """As the model knows them."""
    for tool in tools if isinstance(tools, list) else ():
        kind = tool.get("type", "function") if isinstance(tool, dict) else None
        if kind == "namespace":
            yield from tool_names(tool.get("tools"), tool.get("name"))
        elif kind in _CALLABLE and isinstance(tool.get("name"), str):
            yield flat_name(tool["name"], namespace)


class Tools:
    """Remembers where each function came from, so that its calls get their own shape back."""

    def __init__(self, given: Sequence[Json], items: Sequence[Json]) -> None:
        """`items` may bring more tools. Of two alike, `given` wins, unless it has been updated."""
        self.origins: dict[str, Origin] = {}
        self._functions: dict[str, Json] = {}
        self._grammars: dict[str, TextGrammar] = {}
        self._left_out: set[str] = set()
        self._removed: set[str] = set()
        for item in items:
            for tool in item["tools"] if item["type"] == "additional_tools" else ():
                self._add(tool, "input", None)
        echoed = (self._add(tool, f"tools[{index}]", None) for index, tool in enumerate(given))
        self.echo = [tool for tool in echoed if tool]
        declared = dict(self._functions), dict(self._grammars)
        for item in items:
            for tool in (
                item["tools"] if item["type"] in ("tool_search_output", FOUND_TOOLS) else ()
            ):
                self._add_from_history(tool)
        self._functions |= declared[0]
        self._grammars |= declared[1]
        for item in items:
            if item["type"] == "configuration_update" and "tools" in item:
                self._update(convert(item["tools"], ToolUpdate, "input"))
        if self._left_out:
            logger.warning("Left out tools that cannot run here: %.200r", sorted(self._left_out))

    @property
    def functions(self) -> list[Json]:
        return [
            {"type": "function", "function": function}
            for name, function in self._functions.items()
            if name not in self._removed
        ]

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

    def _update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._removed.update(self._functions)
        for reference in update.remove or ():
            self._removed.update(self._referred_to(reference))
        for entry in update.replace or update.add or ():
            if entry.reference:
                self._removed.difference_update(self._referred_to(entry.reference))
            elif entry.definition:
                self._add_from_history(entry.definition)

    def _referred_to(self, reference: _Reference) -> list[str]:
        if reference.type == "namespace":
            return [flat for flat, x in self.origins.items() if x.namespace == reference.name]
        return [flat_name(reference.name or reference.type, reference.namespace)]

    def _add_from_history(self, tool: Json) -> None:
        """A refusal would come again on every turn."""
        try:
            self._add(tool, "input", None)
        except RequestError:
            self._left_out.add(str(tool.get("name")))

    def _add(self, given: Json, at: str, space: _Tool | None) -> Json | None:
        """Returns it as the response shows it."""
        kind = given.get("type", "function")
        searches = kind == SEARCH and given.get("execution") == "client" and not space
        if searches:  # The client runs it, like a function.
            searches = self.origins.get(SEARCH, _SEARCH_ORIGIN) == _SEARCH_ORIGIN
        if not searches and kind not in (*_CALLABLE, "namespace"):
            self._left_out.add(str(kind))
            return None
        tool = convert(given | {"name": SEARCH} if searches else given, _Tool, at)
        if kind == "namespace":
            inner = (self._add(x, f"{at}.tools[{i}]", tool) for i, x in enumerate(tool.tools))
            return given | {"description": tool.description or "", "tools": [x for x in inner if x]}
        origin = Origin(tool.name, space.name if space else None, kind)
        name = flat_name(origin.name, origin.namespace)
        if self.origins.get(name, origin) not in (origin, _SEARCH_ORIGIN):
            raise invalid(f"{at}.name", f"another tool is also called `{name}`")
        self.origins[name] = origin
        self._removed.discard(name)
        notes = [space.description if space else None, tool.description]
        self._grammars.pop(name, None)
        if kind == "custom" and tool.format and tool.format.type == "grammar":
            syntax, definition = tool.format.syntax, tool.format.definition
            if not definition.strip():
                raise invalid(f"{at}.format.definition", "it is empty")
            self._grammars[name] = TextGrammar(syntax, definition)
            notes.append(f"The input must match this {syntax} grammar:\n{definition}")
        function = {
            "name": name,
            "description": "\n".join(filter(None, notes)) or None,
            "parameters": _TEXT_INPUT if kind == "custom" else tool.parameters,
            "strict": tool.strict,
        }
        self._functions[name] = {key: value for key, value in function.items() if value is not None}
        if kind != "function":
            return given
        shown = {
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": bool(tool.strict),
        }
        return given | {"type": "function", **shown}
