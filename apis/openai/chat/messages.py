"""Chat messages on the wire, and their reading into the pipeline's."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.apis.http.surrogates import replace_lone_surrogates
from tokenlane.apis.openai.common.content import read_parts
from tokenlane.apis.openai.common.thinking import read_answer
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.request import Message, Role, ToolCall


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    type: Literal["function"] | None = None


class WireMessage(Struct):
    role: Literal[Role, "function"]
    content: str | list[Any] | UnsetType | None = UNSET
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    def read(self, at: str) -> Message:
        if self.audio:
            raise unsupported(f"{at}.audio", "this server makes no audio")
        calls = self.tool_calls
        if self.function_call and not calls:  # Some clients send one call in both ways.
            calls = [_Call(convert(self.function_call, _Function, f"{at}.function_call"))]
        if calls and self.role != "assistant":
            field = "tool_calls" if self.tool_calls else "function_call"
            raise invalid(f"{at}.{field}", "only an assistant message can have calls")
        if self.content is UNSET and self.role != "assistant":  # Null and empty are meant.
            raise RequestError(f"`{at}.content` is required.", param=f"{at}.content")
        content = None if self.content is UNSET else self.content
        content = self.refusal if self.refusal and not content else content
        reasoning = self.reasoning_content or self.reasoning or None
        if isinstance(content, list) and self.role == "assistant":
            content, reasoning = read_answer(content, f"{at}.content", reasoning)
        elif isinstance(content, list):
            content = read_parts(content, f"{at}.content")
        return Message(
            role="tool" if self.role == "function" else self.role,
            content=content,
            name=self.name,
            reasoning=reasoning,
            tool_calls=None if calls is None else list(map(_read_call, calls)),
            tool_call_id=self.tool_call_id,
        )


def _read_call(call: _Call) -> ToolCall:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        arguments = replace_lone_surrogates(arguments)
    return ToolCall(
        id=call.id or "", name=call.function.name, arguments="" if arguments is None else arguments
    )
