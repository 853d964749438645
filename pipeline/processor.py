"""The two kinds of processor. Built-in ones and plugins derive from the same classes."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from enum import IntEnum
from typing import Any, ClassVar, Literal

from msgspec import Struct

from tokenlane.pipeline.events import Event, FinishReason, Usage
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import InputRequest

ChainKind = Literal["chat", "completion", "embedding"]
# `invalid`: it failed its constraint. `abort`: the client hung up, or a middleware stopped reading.
Ending = Literal[FinishReason, "invalid", "error", "abort"]
Events = Iterable[Event] | AsyncIterable[Event] | Awaitable[Iterable[Event]]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of a component's YAML options."""


class Component:
    """Built once at start-up from its options and the model. Raises `ConfigError` if unfit."""

    options_type: ClassVar[type[Struct]] = Options

    def __init__(self, options: Any, model: ModelInfo) -> None:
        self.options, self.model = options, model

    def notes(self) -> list[str]:
        """What it found out about the model, for `tokenlane check`."""
        return []


class Plugin(Component):
    """A processor or a middleware. Its hooks may be `async`, and `check` calls neither."""

    def start(self) -> Awaitable[None] | None:
        """Before its first request, in each process that may run it."""
        return None

    def stop(self) -> Awaitable[None] | None:
        """After its last request, even if `start` failed."""
        return None


class InputStage(IntEnum):
    """A chain runs them in this order, with exactly one step to render and one to tokenize."""

    ATTACHMENTS = 0  # In the server's own process, and before any middleware.
    MESSAGES = 1
    RENDER = 2
    TEXT = 3
    TOKENIZE = 4
    TOKENS = 5


class InputProcessor(Plugin, ABC):
    """Called from several threads at once, so it holds no per-request state."""

    stage: ClassVar[InputStage] = InputStage.MESSAGES
    chains: ClassVar[tuple[ChainKind, ...]] = ("chat", "completion", "embedding")

    # Its chain sets this. It runs the later steps on a copy of a request, and counts the tokens.
    count_tokens: Callable[[InputRequest], int]

    @abstractmethod
    def process(self, request: InputRequest) -> Awaitable[None] | None:
        """Change the request in place, or refuse it with `RequestError`. It may be `async`."""


class OutputStage(IntEnum):
    """A chain runs them in this order, with exactly one step to detokenize."""

    TOKENS = 1
    DETOKENIZE = 2
    REASONING = 3
    TOOLS = 4
    TEXT = 5


class OutputStream(ABC):
    """One output processor's work on one reply. Its methods may be `async`."""

    unparsed = 0  # how often it met the start of something that it then could not read

    @abstractmethod
    def feed(self, event: Event) -> Events:
        """The events that follow from this one. Pass on those that are not yours."""

    def flush(self, reason: FinishReason) -> Events:
        """Whatever is still held back when the reply ends."""
        return ()

    def ended(self, reason: Ending, usage: Usage) -> Awaitable[None] | None:
        """Called once, last, however the generation ended."""
        return None


class OutputProcessor(Plugin, ABC):
    """Built once. What it holds for one reply belongs in the stream that it opens."""

    stage: ClassVar[OutputStage] = OutputStage.TEXT
    # Request fields that work only through this processor. Without it they are refused.
    honours: ClassVar[tuple[str, ...]] = ()
    # True if it never blocks and takes microseconds. Otherwise its chain runs in a thread.
    inline: ClassVar[bool] = False

    @classmethod
    def refine(cls, options: Any, model: ModelInfo) -> ModelInfo:
        """Add what every processor must know, before any is built."""
        return model

    @abstractmethod
    def open(self, request: InputRequest) -> OutputStream | Awaitable[OutputStream | None] | None:
        """Start on a reply to this prepared request. None: there is nothing to do for it."""
