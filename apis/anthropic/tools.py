"""A request's tools: those that the prompt lists, and those that the conversation brings in."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenlane.apis.anthropic.blocks import as_json
from tokenlane.apis.anthropic.client_tools import CLIENT_TOOLS
from tokenlane.apis.anthropic.dialect import TOOL_UNRESOLVED
from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.apis.http.limits import Limits
from tokenlane.apis.openai.chat.tools import apply_tool_choice
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import OutputOptions, TextPart

_SERVER_SEARCH = "tool_search_tool_"


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Kind(Struct):
    type: str | None = None


class _Tool(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    input_schema: dict[str, Any]
    description: str | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None
    allowed_callers: list[str] | None = None

    def function(self) -> Json:
        """In Chat's shape."""
        notes = [self.description] if self.description else []
        notes += (f"Example input: {as_json(each).text}" for each in self.input_examples or ())
        described = {"description": "\n".join(notes)} if notes else {}
        function = {"name": self.name, **described, "parameters": self.input_schema}
        return {
            "type": "function",
            "function": function | ({"strict": True} if self.strict else {}),
        }


class _Changed(Struct):
    type: str
    name: str = ""
    definition: dict[str, Any] = {}


class _Change(Struct):
    type: Literal["tool_addition", "tool_removal"]
    tool: _Changed


class Toolbox:
    """A tool that comes later is described where it comes, so that the prompt's start stays."""

    def __init__(self, given: Sequence[Json], limits: Limits) -> None:
        self._limits, self._definitions = limits, 0
        self._known: dict[str, _Tool] = {}
        self._server_searches = False
        for index, definition in enumerate(given):
            count = len(self._known)
            if self._define(definition, f"tools[{index}]") and len(self._known) == count:
                raise invalid(f"tools[{index}].name", "another tool has the same name")
        # No search runs here, so the model is given all that one could have found.
        everything = self._server_searches or all(x.defer_loading for x in self._known.values())
        self._listed = {n: x for n, x in self._known.items() if everything or not x.defer_loading}
        self._offered = dict(self._listed)
        self._described = dict(self._listed)

    def load(self, name: str) -> TextPart:
        """Makes it callable, and returns what tells the model so."""
        if (tool := self._known.get(name)) is None:  # A refusal would come again on every turn.
            return TextPart(f"The tool `{name}` is not available.")
        self._offered[name] = tool
        if self._described.get(name) is tool:
            return TextPart(f"The tool `{name}` can be called.")
        self._described[name] = tool
        return TextPart(f"This tool can now be called: {as_json(tool.function()['function']).text}")

    def change(self, block: Json, at: str) -> list[TextPart]:
        """For a `tool_addition` or a `tool_removal`."""
        change = convert(block, _Change, at)
        tool, adds = change.tool, change.type == "tool_addition"
        if adds and tool.type == "tool_definition":
            defined = self._define(tool.definition, f"{at}.tool.definition")
            return [self.load(defined.name)] if defined else []
        if tool.type != "tool_reference":
            raise unsupported(f"{at}.tool.type", f"`{tool.type:.60}` names no tool of a client's")
        if tool.name not in self._known:
            message = f"`{at}.tool` names `{tool.name:.256}`, which has not been defined."
            raise RequestError(message, param=f"{at}.tool", code=TOOL_UNRESOLVED)
        if adds:
            return [self.load(tool.name)]
        self._offered.pop(tool.name, None)
        return [TextPart(f"The tool `{tool.name}` can no longer be called.")]

    def note_use(self, name: str) -> None:
        """A deferred tool is listed if it is used and nothing has described it."""
        if name in self._known and name not in self._described:
            self._listed[name] = self._offered[name] = self._described[name] = self._known[name]

    def listed(self) -> list[Json]:
        """With none, a template would not say how to call those that came later."""
        return [tool.function() for tool in (self._listed or self._offered).values()]

    def eager(self, by_default: bool) -> set[str]:
        """The names of those whose input is streamed as it is written."""
        wishes = {name: tool.eager_input_streaming for name, tool in self._known.items()}
        return {name for name, wish in wishes.items() if (by_default if wish is None else wish)}

    def choose(self, choice: MessagesToolChoice, output: OutputOptions) -> None:
        wanted: str | Json = choice.type
        if choice.type == "tool":
            if not choice.name:
                raise invalid("tool_choice.name", "it must name one of `tools`")
            self.note_use(choice.name)
            wanted = {"function": {"name": choice.name}}
        output.parallel_tool_calls = not choice.disable_parallel_tool_use
        apply_tool_choice(wanted, [tool.function() for tool in self._offered.values()], output)

    def _define(self, given: Json, at: str) -> _Tool | None:
        self._definitions += 1
        self._limits.check("tools", self._definitions, "tools")
        kind = convert(given, _Kind, at).type or "custom"
        if kind.startswith(_SERVER_SEARCH):
            self._server_searches = True
            return None
        if kind != "custom" and kind not in CLIENT_TOOLS:
            why = f"there is no `{kind:.60}` here; give a tool that has an `input_schema`"
            raise unsupported(f"{at}.type", why)
        tool = convert(given | CLIENT_TOOLS.get(kind, {}), _Tool, at)
        if tool.allowed_callers and "direct" not in tool.allowed_callers:
            raise unsupported(
                f"{at}.allowed_callers", "no code runs here, so it must have `direct`"
            )
        self._known[tool.name] = tool
        return tool
