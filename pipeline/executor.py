"""The boundary to whatever runs the model: plain data in, steps of tokens out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct

from tokenlane.pipeline.constraint import Constraint
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Token
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.processor import Component
from tokenlane.pipeline.share import Share

# What an engine may have to do without.
Fallback = Literal[
    "kernels",
    "cuda_graphs",
    "chunkwise_recurrence",
    "grouped_product",
    "fast_path",
    "paged_attention",
    "model_cache",
]


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """One sequence to generate, with every default resolved and every value checked."""

    token_ids: tuple[int, ...]
    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0: off
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    label_token_ids: tuple[int, ...] = ()
    constraint: Constraint | None = None
    images: tuple[Image, ...] = ()  # one for each placeholder, which is not yet expanded
    cache_salt: str = ""  # Requests with different ones must share no cached prefix.
    adapter: str = ""  # the name of one of `ModelInfo.adapters`. It keeps prefixes apart too.
    share: Share = Share()
    engine_fields: dict[str, Any] = {}  # only those that `Capabilities` names


class EncodingRequest(Struct, frozen=True, kw_only=True):
    """One input to embed or to score."""

    token_ids: tuple[int, ...]
    type_ids: tuple[int, ...] = ()
    unpooled_tokens: int = 0
    image: Image | None = None
    dimensions: int | None = None
    share: Share = Share()


class Step(Struct, frozen=True, array_like=True):
    """What one sequence gained. When it finishes with `stop`, its last token is the stop token."""

    tokens: tuple[Token, ...]
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0  # in one step only
    prompt_logprobs: tuple[Token, ...] | None = None  # in the first step
    prompt_tokens: int = 0  # from an executor that learns only now how long its images are


class Capabilities(Struct, frozen=True, kw_only=True):
    """What an executor can do. A request that needs more is refused before it gets there."""

    context_length: int
    prompt_logprobs: bool = False
    grammars: bool = False
    images: bool = False
    embedding_size: int = 0
    engine_fields: tuple[str, ...] = ()  # of a request's body, which it passes on to its engine


class Statistics(Struct, frozen=True, tag=True):
    """An engine's state now, and what happened since its last report."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of the KV cache that sequences hold
    preemptions: int = 0
    queue_seconds: tuple[float, ...] = ()  # of each sequence that began to run
    restarts: int = 0
    steps: int = 0
    overlapped_steps: int = 0  # those launched before the one before them was collected
    fallbacks: tuple[Fallback, ...] | None = None  # all that it runs with; None: as before


class StepStream(Protocol):
    """One sequence in progress. Whoever has it must close it."""

    async def next(self) -> Step:
        """The next step, until one has a finish reason. Raises `ServerError` on a failure."""

    def close(self) -> None:
        """Abort, unless finished. Not a coroutine, so that it also works in a cancelled task."""


class Executor(Component, ABC):
    """Building one loads nothing; `start` does."""

    takes_adapters: ClassVar[bool] = False  # whether it heeds a request's `adapter`
    # The server sets this, to feed its metrics.
    report: Callable[[Statistics], None] = staticmethod(lambda statistics: None)

    async def start(self) -> None:
        """Return once requests can be served or `healthy` says not, or raise `ConfigError`."""

    async def stop(self) -> None:
        """Release everything, even if `start` failed or was cancelled."""

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @property
    def healthy(self) -> bool:
        return True

    @abstractmethod
    async def submit(self, request: GenerationRequest) -> StepStream:
        """Begin generating. A refusal is raised here, before the client has been sent anything."""

    async def confirm(self, steps: StepStream) -> None:
        """Wait for a refusal that `submit` could not know of, in a reply's first stream."""

    def prompt_length(self, token_ids: Sequence[int], images: Sequence[Image]) -> int:
        """With each image's own tokens. It may be slow, and is called in a thread."""
        return len(token_ids)

    async def encode(self, requests: Sequence[EncodingRequest]) -> list[bytes]:
        """One vector of float32 for each."""
        raise RequestError("This model's executor cannot embed or rerank.", param="model")
