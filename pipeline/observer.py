"""What a served model reports as it works on a request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenlane.pipeline.attachment import StoredFile
from tokenlane.pipeline.collected import without_tokens
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Event, Token, Usage
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import Caller, InputRequest, Timing
from tokenlane.pipeline.share import Share


@dataclass
class GenerationLog:
    """All of one pass through a model's chains, for the inspector. It is filled in as it goes."""

    model: str
    info: ModelInfo
    request: InputRequest
    started: float = field(default_factory=time.time)
    first_token: float | None = None  # a time, like `started` and `ended`
    ended: float | None = None
    tokens: list[Token] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    timings: Sequence[Timing] = ()  # of the output chain

    def add(self, tokens: Sequence[Token], events: Sequence[Event]) -> None:
        self.first_token = self.first_token or time.time()
        self.tokens += (Token(token.id) for token in tokens)
        self.events += without_tokens(events)


class RequestObserver:
    """Is told of one request's progress, and gives its caller's settings. This one ignores it."""

    caller = Caller()
    share = Share()
    cache_salt = ""
    keeps_secrets = False  # whether the operator's prompts are hidden from its caller
    token_limit: int | None = None  # for prompts that are only counted
    most_generations = 64  # that middleware may start for one choice

    def for_model(self, name: str) -> "RequestObserver":
        """For the same request, where middleware takes it to another model."""
        return self

    def read_file(self, file_id: str, param: str) -> StoredFile:
        """One of the caller's uploads. Called in a thread."""
        raise RequestError(f"`{param}` names an upload, and only a server has those.", param=param)

    def log(self, model: str, info: ModelInfo, request: InputRequest) -> GenerationLog | None:
        """A log to fill in, if one is wanted."""
        return None

    def prepared(self, timings: Sequence[Timing], prompt: object) -> None:
        """Input processors have run. Called in a thread."""

    def submitting(self, prompt_tokens: int) -> None:
        """A prompt is about to go to the executor. Called in a thread, and may refuse it."""

    def stepped(self, gap: float | None) -> None:
        """A choice gained tokens, so many seconds after its last. None: these are its first."""

    def ended(self, reason: str, usage: Usage, timings: Sequence[Timing], unparsed: int) -> None:
        """A choice is over: for a finish reason, `invalid`, `error` or `abort`."""

    def replied(self, events: Sequence[Event]) -> None:
        """The outermost middleware gave these for the first choice."""
