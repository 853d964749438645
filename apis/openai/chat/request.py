"""A Chat Completions body, and its reading into an `InputRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from tokenlane.apis.http.body import convert, extra_fields, invalid, refuse_unsupported, unsupported
from tokenlane.apis.openai.chat.messages import WireMessage
from tokenlane.apis.openai.chat.tools import (
    apply_function_call,
    apply_tool_choice,
    read_functions,
    read_tools,
)
from tokenlane.apis.openai.common.engine_fields import engine_fields
from tokenlane.apis.openai.common.generation import (
    UNSUPPORTED,
    Alternatives,
    Effort,
    GenerationBody,
)
from tokenlane.pipeline.request import Chat, InputRequest

_UNSUPPORTED = UNSUPPORTED | {
    "audio": "this server makes no audio",
    "echo": "only /v1/completions can echo",
    "documents": "pass them in `chat_template_kwargs`",
    "chat_template": "a request cannot bring a template; see --chat-template",
    "add_special_tokens": "a chat gets only the special tokens that its template writes",
}


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[WireMessage], Meta(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] = []
    function_call: Literal["auto", "none"] | dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    modalities: list[str] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


def read_chat(fields: dict[str, Any]) -> tuple[ChatBody, InputRequest]:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, ChatBody)
    if set(body.modalities) - {"text"}:
        raise unsupported("modalities", "this server makes only text")
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs `logprobs: true`")
    if body.continue_final_message and body.add_generation_prompt:
        raise invalid("continue_final_message", "it cannot go with `add_generation_prompt: true`")
    if body.functions and body.tools:
        raise invalid("functions", "it cannot go with `tools`")
    tools = read_functions(body.functions) or read_tools(body.tools or [])
    chat = Chat(
        messages=[message.read(f"messages[{i}]") for i, message in enumerate(body.messages)],
        tools=tools or None,
        reasoning_effort=body.reasoning_effort,
        template_arguments=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )
    output = body.output(fields)
    output.parallel_tool_calls = body.parallel_tool_calls and not body.functions
    if not body.function_call:
        apply_tool_choice(body.tool_choice, tools, output)
    elif body.tool_choice == "auto":
        apply_function_call(body.function_call, tools, output)
    else:
        raise invalid("function_call", "it cannot go with `tool_choice`")
    output.separate_reasoning = body.separate_reasoning
    sampling = body.sampling(logprobs=body.top_logprobs if body.logprobs else None)
    return body, InputRequest(
        payload=chat,
        sampling=sampling,
        output=output,
        extra=extra_fields(fields, body),
        engine_fields=engine_fields(fields),
    )
