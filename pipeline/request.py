"""A request as the input chain sees it, whichever API it came through."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from tokenlane.pipeline.attachment import Attachment, AttachmentKind
from tokenlane.pipeline.constraint import Check, Constraint
from tokenlane.pipeline.errors import PluginMistake, RequestError
from tokenlane.pipeline.image import Image, ImagePart
from tokenlane.pipeline.prompt import MarkedText, Span
from tokenlane.pipeline.share import Share

T = TypeVar("T")
Role = Literal["system", "developer", "user", "assistant", "tool"]
INSTRUCTING_ROLES = ("system", "developer")
# Whether the prompt has opened the model's reasoning, has closed it, or leaves it to the model.
ReasoningState = Literal["open", "closed", "optional"]


class TextPart(Struct, frozen=True, tag="text"):
    text: str


Part = TextPart | ImagePart | Attachment


class ToolCall(Struct, kw_only=True):
    """A call in a past assistant turn."""

    id: str
    name: str
    arguments: str | dict[str, Any]


class Message(Struct, kw_only=True):
    role: Role
    content: str | MarkedText | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str | MarkedText:
        """The content in one piece. Text parts that follow each other are joined with a newline."""
        if not isinstance(self.content, list):
            return self.content or ""
        spans: list[Span] = []
        for is_text, parts in groupby(self.content, lambda part: isinstance(part, TextPart)):
            if is_text:
                spans.append(
                    Span("\n".join(part.text for part in parts if isinstance(part, TextPart)))
                )
            else:
                spans += (Span("", image=part) for part in parts if isinstance(part, ImagePart))
        text = MarkedText(tuple(spans))
        return text if any(span.image for span in spans) else str(text)

    def image_parts(self) -> list[ImagePart]:
        if self.content is None or isinstance(self.content, str):
            return []
        text = self.text
        return [] if isinstance(text, str) else [span.image for span in text.spans if span.image]


class Chat(Struct, kw_only=True, tag="chat"):
    messages: list[Message]
    # In OpenAI's Chat shape and the client's key order, since templates print them as they are.
    tools: list[dict[str, Any]] | None = None
    template_arguments: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    truncate: bool = False  # drop the oldest turns, if it does not fit the context


class Completion(Struct, kw_only=True, tag="completion"):
    """A raw prompt: text or token ids."""

    prompt: str | list[int]
    suffix: str | None = None
    add_special_tokens: bool = True


class Embedding(Struct, kw_only=True, tag="embedding"):
    """An input for a model that gives one vector or score."""

    prompt: str | list[int]
    pair: str | None = None  # the second text of a cross-encoder
    image: ImagePart | None = None
    truncate: int | None = None  # to so many tokens; -1: to the model's limit
    param: str = "input"

    def limit(self, context_length: int) -> int | None:
        if not self.truncate:
            return None
        return context_length if self.truncate < 0 else min(self.truncate, context_length)


class Sampling(Struct, kw_only=True):
    """How tokens are chosen. None leaves the value to the model's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    max_tokens: int | None = None  # None: the rest of the context
    token_ceiling: int | None = None  # with no `max_tokens`: this, if the context has room for it
    min_tokens: int = 0
    priority: int = 0  # among the same key's requests; the lowest goes first
    ignore_eos: bool = False
    stop_token_ids: list[int] = []
    # How many alternatives to report beside each token. None: no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    label_token_ids: list[int] = []  # reported as the alternatives, instead of the likeliest


class OutputFormat(Struct, frozen=True, kw_only=True):
    """What the content must be."""

    kind: Literal["json", "choice", "regex", "grammar", "tag"]
    value: Any  # a JSON Schema, the choices, a pattern, EBNF, or a structural tag's format
    param: str  # the request field that asked for it
    compact_json: bool = False
    name: str = ""
    description: str = ""


class TextGrammar(Struct, frozen=True):
    syntax: Literal["lark", "regex"]
    definition: str


class OutputOptions(Struct, kw_only=True):
    """What is wanted of the reply."""

    stop: list[str] = []
    keep_stop: bool = False  # leave the stop string or stop token in the text
    skip_special_tokens: bool = True
    separate_reasoning: bool = True  # False: `Reasoning` events keep their markers and layout
    tools: list[dict[str, Any]] = []  # those that the model may call
    text_grammars: dict[str, TextGrammar] = {}  # by name, for tools that take one `input` string
    must_call: bool = False
    only_these_tools: bool = False  # The client has named them, or has ruled out all.
    check_calls: bool = False  # A reply fails if any call is invalid, not only a strict tool's.
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # of those that middleware runs
    format: OutputFormat | None = None
    thinking_budget: int | None = None  # in tokens


class Timing(Struct, frozen=True):
    processor: str
    started: float  # as `time.time` gives it
    seconds: float
    changes: Sequence[dict[str, Any]] = ()  # to the request, if those were asked for


class Caller(Struct, frozen=True):
    """Whose request it is. Outside a server, nobody's."""

    name: str | None = None  # of its API key; None if that has none, or no keys are set
    request_id: str = ""
    api: str = ""  # such as `chat`, `completions`, `responses` or `score`
    batch: str = ""  # the id of the batch that it is a line of


class InputRequest(Struct, kw_only=True):
    """Input processors change this in place, and fill in the fields from `prompt` on."""

    payload: Chat | Completion | Embedding
    sampling: Sampling = field(default_factory=Sampling)
    output: OutputOptions = field(default_factory=OutputOptions)
    extra: dict[str, Any] = {}  # the body's fields that the API does not know
    engine_fields: dict[str, Any] = {}  # those that only some executors take, as they came
    state: dict[str, Any] = {}  # from input processors to output processors; it must pickle
    cache_salt: str = ""  # Requests share what is cached only if this is equal.
    context_length: int | None = None  # the running executor's: it may be less than the model's
    token_limit: int | None = None  # A prompt far over this is refused, not tokenized.
    prompt: MarkedText | None = None
    token_ids: list[int] | None = None
    type_ids: list[int] = []  # which text of a pair each token is from
    unpooled_tokens: int = 0  # those at the start that an embedding's pooling leaves out
    images: list[Image] = []  # one for each placeholder in `token_ids`
    reasoning: ReasoningState = "closed"
    constraint: Constraint | None = None
    check: Check | None = None
    timings: list[Timing] = []  # of the input processors that have run
    caller: Caller = Caller()
    share: Share = Share()  # the caller's, of an executor
    trial: bool = False  # It is only being counted or shown, and nothing will be generated for it.

    def copy(self) -> "InputRequest":
        """One that shares nothing with this one that could be changed."""
        return deepcopy(self)

    @property
    def chat(self) -> Chat:
        """The payload, for processors that run in chat chains only."""
        if not isinstance(self.payload, Chat):
            raise PluginMistake('this request is not a chat; `chains = ("chat",)` keeps those away')
        return self.payload

    @property
    def payload_field(self) -> str:
        """The field to blame for a fault in the prompt as a whole."""
        if isinstance(self.payload, Embedding):
            return self.payload.param
        return "messages" if isinstance(self.payload, Chat) else "prompt"

    def options(self, name: str, kind: type[T]) -> T | None:
        """An extra field of the body, checked against a type. None if it is absent."""
        try:
            return msgspec.convert(self.extra[name], kind) if name in self.extra else None
        except msgspec.ValidationError as error:
            raise RequestError(f"Invalid `{name}`: {error}.", param=name) from None

    def rewrite_text(self, change: Callable[[str], str]) -> None:
        """Changes the client's text: the prompt, or messages' content, reasoning and arguments."""
        payload = self.payload
        if not isinstance(payload, Chat):
            for name in ("prompt", "suffix", "pair"):
                if isinstance(text := getattr(payload, name, None), str):
                    setattr(payload, name, change(text))
            return
        for message in payload.messages:
            message.content = _rewritten(message.content, change)
            message.reasoning = _rewritten(message.reasoning, change)
            for call in message.tool_calls or ():
                call.arguments = _rewritten_arguments(call.arguments, change)

    def image_parts(self) -> list[ImagePart]:
        if isinstance(self.payload, Chat):
            return [part for message in self.payload.messages for part in message.image_parts()]
        image = self.payload.image if isinstance(self.payload, Embedding) else None
        return [image] if image else []

    def parts(self) -> list[Part]:
        """Of the messages whose content is still a list."""
        messages = self.payload.messages if isinstance(self.payload, Chat) else ()
        return [part for x in messages if isinstance(x.content, list) for part in x.content]

    def replace_attachments(self, kind: AttachmentKind, read: Callable[[Attachment], Part]) -> None:
        for message in self.chat.messages:
            if isinstance(parts := message.content, list):
                message.content = [
                    read(x) if isinstance(x, Attachment) and x.kind == kind else x for x in parts
                ]

    def decoded_images(self, takes_images: bool) -> list[Image]:
        """Refuses the request if any would be lost."""
        for part in (parts := self.image_parts()):
            if part.image is None:
                lack = "its chain has no `decode_images`" if takes_images else "it takes only text"
                raise RequestError(
                    f"This model cannot take `{part.param}`: {lack}.", param=part.param
                )
        return [part.image for part in parts if part.image]


def _rewritten(value: Any, change: Callable[[str], str]) -> Any:
    match value:
        case str():
            return change(value)
        case TextPart():
            return TextPart(change(value.text))
        case MarkedText():
            return MarkedText(
                tuple(x if x.trusted or x.image else Span(change(x.text)) for x in value.spans)
            )
        case list():
            return [_rewritten(item, change) for item in value]
        case dict():
            return {key: _rewritten(item, change) for key, item in value.items()}
    return value


def _rewritten_arguments(arguments: Any, change: Callable[[str], str]) -> Any:
    """The strings inside JSON text are changed, so that its escapes and quotes stay sound."""
    try:
        value = msgspec.json.decode(arguments)
    except (msgspec.DecodeError, TypeError):
        return _rewritten(arguments, change)
    changed = _rewritten(value, change)
    return arguments if changed == value else json.dumps(changed, ensure_ascii=False)
