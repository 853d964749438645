"""The boundary to whatever runs a speech model: a window of sound in, timed tokens out."""

from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop

from msgspec import Struct

from tokenlane.pipeline.share import Share

SAMPLE_RATE = 16_000
WINDOW_SECONDS = 30


class Window(Struct, frozen=True, kw_only=True):
    """As much sound as the model hears at once."""

    samples: bytes  # mono, float32, at `SAMPLE_RATE`
    prompt: tuple[int, ...] = ()  # text that came before the sound
    prefix: tuple[int, ...] = ()  # its first words, where it overlaps the window before it
    languages: tuple[str, ...] = ()  # the codes to choose from; none: all
    translate: bool = False
    temperature: float = 0
    seed: int | None = None
    share: Share = Share()

    @property
    def seconds(self) -> float:
        return len(self.samples) / 4 / SAMPLE_RATE


class WindowTokens(Struct, frozen=True, kw_only=True):
    """What was said in a window, after its prefix."""

    token_ids: list[int]
    logprobs: list[float]
    times: list[float]  # in seconds: each token's start, then the last one's end
    complete: bool  # False: the model ran out of room, or was caught in a loop
    language: str
    no_speech_prob: float
    prompt_tokens: int


class WindowExecutor(ABC):
    """An executor that can also transcribe."""

    loop: AbstractEventLoop | None = None  # the one that started it, for callers in threads

    @abstractmethod
    async def transcribe(self, window: Window) -> WindowTokens:
        """Cancelling it frees the engine."""
