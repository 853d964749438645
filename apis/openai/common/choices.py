"""What the encoders of Chat and Completions share: a list of choices, with usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import ClassVar

from tokenlane.apis.http.sse import sse
from tokenlane.apis.openai.common.generation import GenerationBody, StreamOptions
from tokenlane.apis.openai.common.logprobs import finite
from tokenlane.pipeline.events import Event, PromptLogprobs
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.served_model import ServedModel


class ChoicesEncoder(ABC):
    """Writes one reply, once: whole or as a stream. A subclass spells a single choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationBody, reply: Reply) -> None:
        self.reply = reply
        self.vocabulary = model.info.vocabulary
        self._stream_options = body.stream_options or StreamOptions()
        self._head: Json = {
            "id": body.reply_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        self._chunk = self._head | ({"usage": None} if self._stream_options.include_usage else {})

    @abstractmethod
    def whole_choice(self, index: int, events: Sequence[Event]) -> Json: ...

    @abstractmethod
    def chunk_choices(self, index: int, events: Sequence[Event]) -> Iterable[Json]:
        """Each becomes a chunk of its own."""

    def opening_choices(self) -> Iterable[Json]:
        return ()

    async def whole(self) -> Json:
        collected: list[list[Event]] = [[] for _ in self.reply.choices]
        async with aclosing(self.reply.events()) as steps:
            async for index, events in steps:
                collected[index] += events
        choices = [self.whole_choice(index, events) for index, events in enumerate(collected)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def stream(self) -> AsyncGenerator[bytes, None]:
        if opening := self._chunks(self.opening_choices()):
            yield opening
        async with aclosing(self.reply.events()) as steps:
            async for index, events in steps:
                if chunks := self._chunks(self.chunk_choices(index, events)):
                    yield chunks
        if self._stream_options.include_usage:
            yield sse({**self._head, "choices": [], "usage": self._usage()})

    def failure(self, error: Json) -> bytes:
        return sse(error)

    def prompt_logprobs(self, event: PromptLogprobs) -> list[Json | None]:
        """In vLLM's shape: for each place, the prompt's token and the alternatives, by id."""
        places: list[Json | None] = []
        for token in event.tokens:
            if (scores := token.logprobs) is None:
                places.append(None)
                continue
            ranked = {token.id: (scores.logprob, scores.rank)}
            ranked |= {i: (logprob, rank) for rank, (i, logprob) in enumerate(scores.top, 1)}
            places.append(
                {
                    str(token_id): {
                        "logprob": finite(logprob),
                        "rank": rank,
                        "decoded_token": self.vocabulary.token_text(token_id),
                    }
                    for token_id, (logprob, rank) in ranked.items()
                }
            )
        return places

    def _chunks(self, choices: Iterable[Json]) -> bytes:
        if self._stream_options.continuous_usage_stats:
            self._chunk["usage"] = self._usage()
        chunks, chunk = b"", self._chunk
        for choice in choices:
            chunk["choices"] = (choice,)
            chunks += sse(chunk)
        return chunks

    def _usage(self) -> Json:
        usage = self.reply.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
