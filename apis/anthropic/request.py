"""A Messages body, and its reading into an `InputRequest`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenlane.apis.anthropic.blocks import Content
from tokenlane.apis.anthropic.context_edits import Compact, ContextEdits
from tokenlane.apis.anthropic.conversation import Conversation, MessagesTurn
from tokenlane.apis.anthropic.dialect import THREAD_UNSUPPORTED
from tokenlane.apis.anthropic.tools import MessagesToolChoice, Toolbox
from tokenlane.apis.http.body import convert, extra_fields, invalid, refuse_unsupported, unsupported
from tokenlane.apis.http.limits import Limits
from tokenlane.apis.openai.common.engine_fields import engine_fields
from tokenlane.apis.openai.common.generation import (
    UNSUPPORTED,
    Count,
    Effort,
    GenerationBody,
    ThinkingBudget,
)
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import Chat, InputRequest

_UNSUPPORTED = UNSUPPORTED | {
    "container": "no code runs here",
    "mcp_servers": "the operator can give a model MCP servers, with the `mcp` middleware",
    "prompt_logprobs": "a message has no place for them",
}
_NO_COMPACTION = "this API writes no summaries here; have the client compact"


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: ThinkingBudget | None = None
    # No model here writes updates or titles, so those show nothing.
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: dict[str, Any] | None = None


class Resumption(Struct):
    type: Literal["enabled", "disabled"]


class BillingPolicy(Struct):
    bill_to: Literal["self", "user_profile"] | None = None


class Diagnostics(Struct):
    previous_message_id: str | None = None


class CountTokensBody(GenerationBody, kw_only=True):
    messages: Annotated[list[MessagesTurn], Meta(min_length=1)]
    system: Content | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the older place of `output_config.format`
    stop_sequences: list[str] = []
    context_management: ContextEdits | None = None
    chat_template_kwargs: dict[str, Any] = {}


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Count
    compaction: dict[str, Any] | None = None
    fallbacks: Literal["default"] | list[Any] = []
    resumption: Resumption | None = None
    billing_policy: BillingPolicy | None = None
    diagnostics: Diagnostics | None = None


@dataclass(frozen=True)
class MessagesRequest:
    """A body that has been read."""

    body: CountTokensBody
    input: InputRequest
    tools: Toolbox
    loading_calls: set[str]  # Their results describe tools, so no edit may clear them.


def read_request(
    fields: Json, wire_type: type[CountTokensBody], limits: Limits, sealer: Sealer
) -> MessagesRequest:
    if "thread" in fields:  # With this code, the SDK sends the whole conversation instead.
        message = "`thread` is not supported: send the whole conversation without it."
        raise RequestError(message, param="thread", code=THREAD_UNSUPPORTED)
    refuse_unsupported(fields, _UNSUPPORTED)
    _refuse_options(body := convert(fields, wire_type))
    conversation = Conversation(tools := Toolbox(body.tools, limits), sealer)
    conversation.read(body.system, body.messages)
    limits.check("messages", len(conversation.messages) - bool(body.system), "messages")

    config = body.output_config or OutputConfig()
    formats = {"output_config.format": config.format, "output_format": body.output_format}
    output = body.output(fields, next((x for x in formats.items() if x[1] is not None), None))
    output.stop += filter(None, body.stop_sequences)
    tools.choose(body.tool_choice or MessagesToolChoice("auto"), output)
    sampling = body.sampling(logprobs=None, allow_no_tokens=True)
    if sampling.max_tokens:  # Clients ask for more than most contexts hold. 0 only fills the cache.
        sampling.max_tokens, sampling.token_ceiling = None, sampling.max_tokens
    chat = Chat(
        messages=conversation.messages,
        tools=tools.listed() or None,
        reasoning_effort=conversation.effort or config.effort,
        template_arguments=body.chat_template_kwargs,
    )
    request = InputRequest(
        payload=chat,
        sampling=sampling,
        output=output,
        extra=extra_fields(fields, body),
        engine_fields=engine_fields(fields),
    )
    _apply_prefill(request)
    if body.thinking:
        _apply_thinking(body.thinking, request)
    return MessagesRequest(body, request, tools, conversation.loading_calls)


def _refuse_options(body: CountTokensBody) -> None:
    if body.n > 1:
        raise unsupported("n", "a message has one choice")
    for index, edit in enumerate(body.context_management.edits if body.context_management else ()):
        if isinstance(edit, Compact):
            param = f"context_management.edits[{index}]"
            raise unsupported(param, f"`{edit.__struct_config__.tag}`: {_NO_COMPACTION}")
    if not isinstance(body, MessagesBody):
        return
    if body.compaction is not None:
        raise unsupported("compaction", _NO_COMPACTION)
    if body.fallbacks and body.fallbacks != "default":
        raise unsupported("fallbacks", "the operator sets them, with the `fallback` middleware")
    if body.resumption and body.resumption.type == "enabled":
        raise unsupported("resumption", "to go on with a reply, send it as the last message")
    if body.billing_policy and body.billing_policy.bill_to == "user_profile":
        raise unsupported("billing_policy", "this server bills nobody")


def _apply_prefill(request: InputRequest) -> None:
    """The text of a last message that is the assistant's is the start of the reply."""
    messages = request.chat.messages
    last = messages[-1] if messages else None
    if last and last.role == "assistant" and not last.tool_calls:
        if last.content and request.output.format:
            raise invalid(request.output.format.param, "it cannot go with a prefilled reply")
        if last.content:
            request.chat.continue_final_message, request.chat.add_generation_prompt = True, False
        elif not last.reasoning:
            messages.pop()
    if not messages:
        raise invalid("messages", "they hold nothing to answer")


def _apply_thinking(thinking: ThinkingConfig, request: InputRequest) -> None:
    chat, budget = request.chat, thinking.budget_tokens
    if thinking.type in ("disabled", "between_tools"):
        # The budget is for templates that have no switch.
        chat.reasoning_effort, request.output.thinking_budget = "none", 0
        return
    if thinking.type == "enabled" and budget is None:
        raise invalid("thinking.budget_tokens", "it is missing")
    chat.template_arguments = {"enable_thinking": True} | chat.template_arguments
    # One that cannot be reached needs no grammar.
    if budget is not None and budget < (request.sampling.token_ceiling or 0):
        request.output.thinking_budget = budget
