"""Middleware decides what gets generated for a request, and how often."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import ClassVar, Protocol

from tokenlane.pipeline.events import Event
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import ChainKind, Plugin
from tokenlane.pipeline.request import InputRequest


class Generate(Protocol):
    """All that lies behind a middleware. Whatever it runs is charged to the caller."""

    def __call__(
        self, request: InputRequest, *, model: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """Runs later middleware, the chains and the executor, or all of another served model.

        It uses the request up. The last event is a `Finished`, and a failure is a `RequestError`.
        """

    async def encode(self, texts: Sequence[str], *, model: str) -> list[list[float]]:
        """Each text's vector from a served embedding model, or its scores from a classifier."""


class Middleware(Plugin, ABC):
    """Built once, and run for several requests at a time on a loop apart from the server's."""

    chains: ClassVar[tuple[ChainKind, ...]] = ("chat", "completion")  # Other requests pass it by.
    # True if it never blocks, and has no `async` hook. It may then run on the server's own loop.
    inline: ClassVar[bool] = False

    def bind(self, models: Mapping[str, ModelInfo]) -> None:
        """Meets all served models, by name, before it starts. Raises `ConfigError` if unfit."""

    @abstractmethod
    def run(self, request: InputRequest, generate: Generate) -> AsyncIterator[Event]:
        """Yields one choice's events. It gets the request before the input chain."""
