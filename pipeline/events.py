"""What flows through an output chain. Every API is an encoder of this one stream."""

from typing import Any, Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


# There may be millions of the next four, and none can be in a cycle, so the collector skips them.
class Logprobs(Struct, frozen=True, array_like=True, gc=False):
    """From the model's own distribution, before penalties, temperature and filters."""

    logprob: float
    rank: int | None  # 1 is the most likely token; None: a remote engine did not say
    top: tuple[tuple[int, float], ...]  # (token id, logprob), most likely first


class Token(Struct, frozen=True, array_like=True, gc=False):
    """A generated token, not yet decoded."""

    id: int
    logprobs: Logprobs | None = None


class Text(Struct, frozen=True, gc=False):
    """A piece of the answer, with the tokens that it came from."""

    text: str
    tokens: tuple[Token, ...] = ()


class Reasoning(Struct, frozen=True, gc=False):
    """A piece of the model's thinking. Its markers' tokens come with no text."""

    text: str
    tokens: tuple[Token, ...] = ()


class Refusal(Struct, frozen=True):
    """A piece of the reason why there is no answer."""

    text: str


class Citation(Struct, frozen=True):
    """A source for the answer's characters from `start` to `end`, or to where the answer ends."""

    url: str
    title: str = ""
    start: int = 0
    end: int | None = None


class Annotation(Struct, frozen=True):
    """A plugin's own data for the client."""

    name: str
    data: Any  # whatever JSON can hold


class ToolCallStart(Struct, frozen=True):
    index: int  # counts a reply's calls from 0
    id: str
    name: str


class ToolCallArguments(Struct, frozen=True):
    """A call's fragments join to its arguments in JSON."""

    index: int
    text: str


class ToolCallEnd(Struct, frozen=True):
    index: int


class PromptLogprobs(Struct, frozen=True):
    """Comes first, if asked for. The prompt's first token has no logprobs."""

    tokens: tuple[Token, ...]


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


class Finished(Struct, frozen=True):
    """The last event. A processor may emit it to end generation; the usage is filled in later."""

    reason: FinishReason
    usage: Usage = Usage()
    stop_string: str | None = None  # the one of the request's that ended the reply


Event = (
    Token
    | Text
    | Reasoning
    | Refusal
    | Citation
    | Annotation
    | ToolCallStart
    | ToolCallArguments
    | ToolCallEnd
    | PromptLogprobs
    | Finished
)
