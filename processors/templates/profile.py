"""What a template can render, and the shape in which it wants a conversation."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import Message
from tokenlane.processors.templates.effort import Effort
from tokenlane.processors.templates.response_format import FormatShape

UNIONS = ("anyOf", "oneOf", "allOf")
THINKING_PART = "a `thinking` content part"

# Takes a client's value and whether the assistant wrote it; gives what the template may see.
Protect = Callable[[Any, bool], Any]


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The defaults are those of a template that takes anything."""

    content_as_parts: bool = False
    reads_tools: bool = True
    takes_null_tools: bool = True  # False: with no tools, the variable must be undefined
    needs_tool_descriptions: bool = False
    # Templates that walk a schema themselves miss what stands behind these.
    follows_references: bool = True
    lost_unions: frozenset[str] = frozenset()  # of `UNIONS`, around all the parameters
    lost_inner_unions: frozenset[str] = frozenset()  # and within one
    # `before_user`: it renders the system message only if a user message comes last.
    system: Literal["always", "before_user", "never"] = "always"
    roles: frozenset[str] = frozenset({"system", "developer"})  # of the two, those that it knows
    late_roles: frozenset[str] = frozenset({"system", "developer"})  # and takes after the first
    takes_system_alone: bool = True
    needs_user: bool = False  # It fails on a conversation in which no user speaks.
    image_roles: frozenset[str] = frozenset()  # beside `user`
    alternates: bool = False
    takes_empty_turns: bool = True
    renders_calls: bool = True
    calls_need_tools: bool = False  # It renders past calls only while tools are offered.
    arguments: Literal["object", "string", "either"] = "either"
    no_content: Literal["empty", "null", "absent"] = "empty"  # beside calls
    text_beside_calls: bool = True
    parallel_calls: bool = True
    short_ids: bool = False
    prints_call_ids: bool = True
    renders_results: bool = True
    orphan_results: bool = True  # that follow no call
    reasoning_key: str | None = None
    needs_reasoning: bool = False  # It fails on an assistant's turn that lacks that key.
    reasoning_beside_text: bool = True  # in a turn with calls
    switches: tuple[str, ...] = ()  # the variables that turn thinking on and off
    efforts: tuple[Effort, ...] = ()  # the variables that say how much
    response_format: FormatShape | None = None  # if it has a place for the reply's schema

    def spell(self, message: Message, protect: Protect) -> dict[str, Any]:
        """The message as the template takes it."""
        own = message.role == "assistant"
        content: Any = message.content
        if isinstance(content, str):
            content = protect(content, own)
        elif message.image_parts():
            content = _with_images(message.text, lambda text: protect(text, own))
        elif isinstance(content, list):
            content = [{"type": "text", "text": protect(part.text, own)} for part in content]
        elif content is not None:
            content = protect(content, own)
        spelled: dict[str, Any] = {"role": message.role, "content": content}
        if message.reasoning and self.reasoning_key == THINKING_PART:
            thought = {"type": "thinking", "thinking": protect(message.reasoning, True)}
            spelled["content"] = [thought, *_as_parts(content)]
        elif message.tool_calls and not content and self.no_content != "empty":
            spelled = {"role": message.role} | (
                {"content": None} if self.no_content == "null" else {}
            )
        elif self.content_as_parts:
            spelled["content"] = _as_parts(content)
        has_reasoning = message.reasoning or (own and self.needs_reasoning)
        if has_reasoning and self.reasoning_key not in (None, THINKING_PART):
            spelled[str(self.reasoning_key)] = protect(message.reasoning or "", True)
        if message.name is not None:
            spelled["name"] = protect(message.name, False)
        if message.tool_call_id is not None:
            spelled["tool_call_id"] = protect(message.tool_call_id, False)
        if message.tool_calls:
            spelled["tool_calls"] = [
                {
                    "id": protect(call.id, False),
                    "type": "function",
                    "function": {
                        "name": protect(call.name, False),
                        "arguments": protect(call.arguments, False),
                    },
                }
                for call in message.tool_calls
            ]
        return spelled


def unprotected(value: Any, assistant: bool) -> Any:
    return str(value) if isinstance(value, MarkedText) else value


def _with_images(content: str | MarkedText, protect: Callable[[MarkedText], str]) -> list[Any]:
    assert isinstance(content, MarkedText)
    parts: list[Any] = []
    for is_image, spans in groupby(content.spans, lambda span: span.image is not None):
        run = MarkedText(tuple(spans))
        parts += (
            [{"type": "image"}] * len(run.spans)
            if is_image
            else [{"type": "text", "text": protect(run)}] * bool(run)
        )
    return parts


def _as_parts(content: str | list[Any] | None) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
