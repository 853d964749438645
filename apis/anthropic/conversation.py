"""`system` and `messages`, read into the pipeline's messages."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from tokenlane.apis.anthropic.blocks import (
    Content,
    as_json,
    each_block,
    misplaced,
    read_block,
    read_text,
)
from tokenlane.apis.anthropic.signatures import recover
from tokenlane.apis.anthropic.tools import Toolbox
from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.apis.openai.common.generation import Effort
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import Message, Part, Role, TextPart, ToolCall

# Claude Code's first line differs between requests, and no cached prefix would survive it.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_NOT_FOR_THE_MODEL = ("fallback", "mcp_tool_listing")


class TurnConfig(Struct):
    effort: Effort | None = None


class MessagesTurn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class _Thinking(Struct):
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None  # of one that is redacted


class _Call(Struct):
    id: str
    name: str
    input: dict[str, Any]


class _Result(Struct):
    tool_use_id: str
    content: Content | dict[str, Any] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None


class _Reference(Struct):
    tool_name: str


class _Found(Struct):
    tool_references: list[_Reference] = []


class _Compaction(Struct):
    content: str | None = None
    tool_changes: list[dict[str, Any]] | None = None


class Conversation:
    """Takes the turns in order. Those of one role that follow each other become one message."""

    def __init__(self, tools: Toolbox, sealer: Sealer) -> None:
        self.messages: list[Message] = []
        self.effort: str | None = None  # the last that a system message has set
        self.loading_calls: set[str] = set()  # whose results describe tools
        self._tools, self._sealer = tools, sealer
        self._tool_notes: list[Part] = []  # They outlast a compaction.
        self._summary: list[Part] | None = None
        self._summed_up_notes = 0
        self._thoughts: list[tuple[Message, str]] = []
        self._instructions = 0

    def read(self, system: Content | None, turns: Sequence[MessagesTurn]) -> None:
        for kind, block, at in each_block(system, "system"):
            if kind != "text":
                raise misplaced(kind, at)
            if text := _BILLING_HEADER.sub("", read_text(block, at)):
                self._say("system", [TextPart(text)])
        self._instructions = len(self.messages)
        last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
        for index, turn in enumerate(turns):
            at = f"messages[{index}].content"
            if turn.content is None and not (turn.role == "system" and turn.output_config):
                raise invalid(at, "it is missing")
            if turn.role == "system":
                cleared = turn.clear_at == "next_user_message" and index < last_user
                self._read_system(turn, at, cleared=cleared)
                continue
            if not turn.content:
                self._say(turn.role, [])
            for kind, block, place in each_block(turn.content, at):
                self._read_block(turn.role, kind, block, place)
        self._join()

    def _join(self) -> None:
        if self._summary:
            self._summary[1:1] = self._tool_notes[: self._summed_up_notes]
        for _, group in groupby(self._thoughts, lambda pair: id(pair[0])):
            turns, thoughts = zip(*group, strict=True)
            turns[0].reasoning = "\n".join(filter(None, thoughts)) or None
        for message in self.messages:
            match message.content:  # As a string, which every template takes.
                case []:
                    message.content = ""
                case [TextPart(text)]:
                    message.content = text

    def _read_system(self, turn: MessagesTurn, at: str, *, cleared: bool) -> None:
        self.effort = (turn.output_config and turn.output_config.effort) or self.effort
        parts: list[Part] = []
        for kind, block, place in each_block(turn.content, at):
            if kind in _TOOL_CHANGES:
                parts += (notes := self._tools.change(block, place))
                self._tool_notes += notes
            elif kind != "text":
                raise misplaced(kind, place)
            elif not cleared:
                parts += read_block(kind, block, place)
        if parts:
            self.messages.append(Message(role="system", content=parts))

    def _read_block(self, role: Role, kind: str, block: Json, at: str) -> None:
        own = role == "assistant"
        if kind.endswith("tool_result"):
            self._read_result(kind, convert(block, _Result, at), at)
        elif kind == "compaction":
            self._compact(convert(block, _Compaction, at), at)
        elif kind in _TOOL_CHANGES:
            self._read_system(MessagesTurn("system", [block]), at, cleared=False)
        elif own and kind in ("thinking", "redacted_thinking"):
            given, turn = convert(block, _Thinking, at), self._say(role, [])
            thought = given.thinking or recover(given.signature or given.data or "", self._sealer)
            self._thoughts.append((turn, thought))
        elif own and kind in _CALLS:
            call, turn = convert(block, _Call, at), self._say(role, [])
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(ToolCall(id=call.id, name=call.name, arguments=call.input))
            self._tools.note_use(call.name)
        elif kind not in _NOT_FOR_THE_MODEL:
            self._say(role, read_block(kind, block, at))

    def _read_result(self, kind: str, result: _Result, at: str) -> None:
        if result.status == "running":
            raise unsupported(f"{at}.status", "a call cannot stay `running`")
        parts: list[Part] = []
        if kind not in ("tool_result", "mcp_tool_result"):  # Another server ran the tool.
            parts.append(as_json(_legible(result.content)))
            if kind == "tool_search_tool_result":
                found = convert(result.content, _Found, f"{at}.content").tool_references
                parts += (self._load(each, result) for each in found)
        elif isinstance(result.content, dict):
            raise invalid(f"{at}.content", "it must be a string or an array of blocks")
        else:
            for inner, block, place in each_block(result.content, f"{at}.content"):
                if inner == "tool_reference":
                    parts.append(self._load(convert(block, _Reference, place), result))
                else:
                    parts += read_block(inner, block, place)
        if result.is_error or result.status == "failed":  # Templates have no place for a flag.
            parts.insert(0, TextPart("Error:"))
        # Results must follow their calls, whatever else the user's turn holds.
        place_in_turn = len(self.messages) - self._ends_with("user")
        message = Message(role="tool", content=parts, tool_call_id=result.tool_use_id)
        self.messages.insert(place_in_turn, message)

    def _load(self, reference: _Reference, result: _Result) -> TextPart:
        self.loading_calls.add(result.tool_use_id)
        self._tool_notes.append(note := self._tools.load(reference.tool_name))
        return note

    def _compact(self, compaction: _Compaction, at: str) -> None:
        """Its summary stands for all that came before it. One that failed has none."""
        if not compaction.content:
            return
        for index, change in enumerate(compaction.tool_changes or ()):
            self._tool_notes += self._tools.change(change, f"{at}.tool_changes[{index}]")
        del self.messages[self._instructions :]
        self._summary = [TextPart(f"A summary of the conversation so far:\n{compaction.content}")]
        self._summed_up_notes = len(self._tool_notes)
        self.messages.append(Message(role="user", content=self._summary))

    def _say(self, role: Role, parts: list[Part]) -> Message:
        if not self._ends_with(role):
            self.messages.append(Message(role=role, content=[]))
        message = self.messages[-1]
        assert isinstance(message.content, list)
        message.content += parts
        return message

    def _ends_with(self, role: Role) -> bool:
        return bool(self.messages) and self.messages[-1].role == role


def _legible(value: Any) -> Any:
    """Without what only the server that made it can read."""
    if isinstance(value, list):
        return [_legible(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return None
    return {k: _legible(each) for k, each in value.items() if not k.startswith("encrypted_")}
