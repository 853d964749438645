"""A Responses body."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tokenlane.apis.http.body import convert, invalid, refuse_unsupported
from tokenlane.apis.openai.common.generation import (
    UNSUPPORTED,
    Alternatives,
    Effort,
    GenerationBody,
)

_UNSUPPORTED = UNSUPPORTED | {
    "prompt": "this server stores no prompt templates",
    "context_management": "call /v1/responses/compact yourself, or set `truncation`",
    "prompt_logprobs": "a response has no place for them",
    "response_format": "in this API it is `text.format`",
    "messages": "in this API they are `input`",
}
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class ConversationReference(Struct):
    id: str


class PromptCacheOptions(Struct):
    prewarm: bool | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class TextOptions(Struct):
    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponseBody(GenerationBody, kw_only=True):
    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | ConversationReference | None = None
    generate: bool = True
    prompt_cache_options: PromptCacheOptions = field(default_factory=PromptCacheOptions)
    store: bool = True
    background: bool = False
    include: list[str] = []
    metadata: Metadata = {}
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tool_calls: int | None = None  # counts only the calls that the server runs
    top_logprobs: Alternatives = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    text: TextOptions = field(default_factory=TextOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    @property
    def conversation_id(self) -> str | None:
        given = self.conversation
        return given.id if isinstance(given, ConversationReference) else given

    @property
    def generates(self) -> bool:
        """If not, the prompt is only computed, for the prefix cache."""
        return self.generate and not self.prompt_cache_options.prewarm

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def wants_summary(self) -> bool:
        return self.reasoning.summary not in (None, "none")


def read_body(fields: dict[str, Any]) -> ResponseBody:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, ResponseBody)
    if body.n != 1:
        raise invalid("n", "a response has one output")
    if body.background and not body.store:
        raise invalid("background", "it needs `store: true`")
    if body.conversation_id and body.previous_response_id:
        raise invalid("conversation", "it cannot go with `previous_response_id`")
    return body
