"""`context_management`: clearing old thinking and old tool results from a conversation."""

from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tokenlane.apis.openai.common.generation import Count
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import InputRequest, Message
from tokenlane.pipeline.served_model import ServedModel

_CLEARED = "[This result was cleared to save room.]"


class InputTokens(Struct, tag="input_tokens"):
    value: Count


class ToolUses(Struct, tag="tool_uses"):
    value: Count


class ThinkingTurns(Struct, tag="thinking_turns"):
    value: Count


class AllTurns(Struct, tag="all"):
    pass


class ClearThinking(Struct, tag="clear_thinking_20251015"):
    keep: ThinkingTurns | AllTurns | Literal["all"] = field(
        default_factory=lambda: ThinkingTurns(1)
    )

    def edit(self, messages: Sequence[Message]) -> tuple[list[Message], int]:
        """The messages as they would be, and how many turns that changes."""
        turns = list(_turn_numbers(messages))
        thoughtful = sorted({n for n, each in zip(turns, messages, strict=True) if each.reasoning})
        kept = self.keep.value if isinstance(self.keep, ThinkingTurns) else len(thoughtful)
        old = set(thoughtful[: max(len(thoughtful) - kept, 0)])
        pairs = zip(turns, messages, strict=True)
        return [replace(each, reasoning=None) if n in old else each for n, each in pairs], len(old)


class ClearToolUses(Struct, tag="clear_tool_uses_20250919"):
    trigger: InputTokens | ToolUses = field(default_factory=lambda: InputTokens(100_000))
    keep: ToolUses = field(default_factory=lambda: ToolUses(3))
    clear_at_least: InputTokens | None = None
    exclude_tools: frozenset[str] | None = None
    clear_tool_inputs: bool | frozenset[str] | None = None

    def edit(
        self, messages: Sequence[Message], spared_calls: Collection[str]
    ) -> tuple[list[Message], int]:
        """The messages as they would be, and how many calls that changes."""
        calls = [call for message in messages for call in message.tool_calls or ()]
        if isinstance(self.trigger, ToolUses) and len(calls) <= self.trigger.value:
            return list(messages), 0
        calls = [call for call in calls if call.name not in (self.exclude_tools or ())]
        old = {call.id for call in calls[: max(len(calls) - self.keep.value, 0)]}
        old.difference_update(spared_calls)
        return [self._cleared(message, old) for message in messages], len(old)

    def _cleared(self, message: Message, old: set[str]) -> Message:
        if message.tool_call_id in old:
            return replace(message, content=_CLEARED)
        if not (message.tool_calls and (names := self.clear_tool_inputs)):
            return message
        calls = [
            replace(x, arguments={}) if x.id in old and (names is True or x.name in names) else x
            for x in message.tool_calls
        ]
        return replace(message, tool_calls=calls)


class Compact(Struct, tag="compact_20260112"):
    """It is read only to be refused by name."""


class ContextEdits(Struct):
    # Each may cost a pass through the input chain.
    edits: Annotated[list[ClearThinking | ClearToolUses | Compact], Meta(max_length=8)] = []

    def apply(
        self, request: InputRequest, model: ServedModel, spared_calls: Collection[str]
    ) -> list[Json]:
        """Changes the request, and reports the edits that did. It counts tokens, so it blocks."""

        def count(messages: list[Message]) -> int:
            trial = replace(request, payload=replace(chat, messages=messages))
            return model.count_tokens(trial.copy())

        if self.edits:
            model.read_ahead(request)
        chat, applied = request.chat, []
        for edit in self.edits:
            least, trigger = 0, 0
            if isinstance(edit, ClearToolUses):
                (edited, number), unit = edit.edit(chat.messages, spared_calls), "tool_uses"
                least = edit.clear_at_least.value if edit.clear_at_least else 0
                trigger = edit.trigger.value if isinstance(edit.trigger, InputTokens) else 0
            else:
                assert isinstance(edit, ClearThinking)
                (edited, number), unit = edit.edit(chat.messages), "thinking_turns"
            if not number or (before := count(chat.messages)) <= trigger:
                continue
            if (saved := max(before - count(edited), 0)) >= least:
                chat.messages, kind = edited, edit.__struct_config__.tag
                applied.append(
                    {"type": kind, f"cleared_{unit}": number, "cleared_input_tokens": saved}
                )
        return applied


def _turn_numbers(messages: Sequence[Message]) -> Iterator[int]:
    """A loop of calls and results is one turn of the assistant's."""
    number, previous = 0, ""
    for message in messages:
        number += message.role == "user" and previous != "tool"
        previous = message.role
        yield number
