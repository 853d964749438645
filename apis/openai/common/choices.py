"""What the encoders of Chat and Completions share: a list of choices, with usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import ClassVar

from tokenlane.apis.http.long_json import mapped
from tokenlane.apis.http.replies import in_chunks
from tokenlane.apis.http.sse import sse, sse_pieces
from tokenlane.apis.openai.common.echo import CheckEcho, Echo, Echoes, shows
from tokenlane.apis.openai.common.gathered import Gathered
from tokenlane.apis.openai.common.generation import GenerationBody, StreamOptions
from tokenlane.pipeline.events import Event, PromptLogprobs
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.served_model import ServedModel


class ChoicesEncoder(ABC):
    """Writes one reply, once: whole or as a stream. A subclass spells a single choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        model: ServedModel,
        body: GenerationBody,
        reply: Reply,
        check: CheckEcho | None = None,
        *,
        scored: bool,
        echo: bool,
    ) -> None:
        self.reply = reply
        self.prompts: dict[int, Echo] = {}  # by choice, if they or their logprobs are wanted
        self._scored, self._reads_prompts = scored, echo or body.prompt_logprobs is not None
        self._echoes = Echoes(reply, model.info, check, with_text=echo)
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
    def whole_choice(self, index: int, gathered: Gathered) -> Json: ...

    @abstractmethod
    def chunk_choices(self, index: int, events: Sequence[Event]) -> Iterable[Json]:
        """Each becomes a chunk of its own."""

    def opening_choices(self) -> Iterable[Json]:
        return ()

    def shown(self, events: Iterable[Event]) -> Iterable[Event]:
        return events

    async def whole(self) -> Json:
        gathered = [Gathered(scored=self._scored) for _ in self.reply.choices]
        async with aclosing(self.reply.events()) as steps:
            async for index, events in steps:
                if self._reads_prompts:
                    events = await self._without_prompt(index, events)
                gathered[index].add(self.shown(events))
        choices = mapped(range(len(gathered)), lambda i: self.whole_choice(i, gathered[i]))
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def stream(self) -> AsyncGenerator[bytes, None]:
        if opening := self._chunks(self.opening_choices()):
            yield opening
        plain = not (self._scored or self._reads_prompts)
        async with aclosing(self.reply.events()) as steps:
            async for index, events in steps:
                if self._reads_prompts:
                    events = await self._without_prompt(index, events)
                choices = self.chunk_choices(index, events)
                if not plain:
                    async for chunk in in_chunks(self._long_chunks(choices)):
                        if chunk:
                            yield chunk
                elif chunks := self._chunks(choices):
                    yield chunks
        if self._stream_options.include_usage:
            yield sse({**self._head, "choices": [], "usage": self._usage()})

    def failure(self, error: Json) -> bytes:
        return sse(error)

    async def _without_prompt(self, index: int, events: list[Event]) -> list[Event]:
        """Takes note of the prompt, once the choice has got that far."""
        scored = next((x for x in events if isinstance(x, PromptLogprobs)), None)
        if scored or (index not in self.prompts and any(map(shows, events))):
            self.prompts[index] = await self._echoes.of(index, scored)
        return [x for x in events if x is not scored] if scored else events

    def _chunks(self, choices: Iterable[Json]) -> bytes:
        chunks, chunk = b"", self._next_chunk()
        for choice in choices:
            chunk["choices"] = (choice,)
            chunks += sse(chunk)
        return chunks

    def _long_chunks(self, choices: Iterable[Json]) -> Iterator[bytes]:
        chunk = self._next_chunk()
        for choice in choices:
            yield from sse_pieces(chunk | {"choices": (choice,)})

    def _next_chunk(self) -> Json:
        if self._stream_options.continuous_usage_stats:
            self._chunk["usage"] = self._usage()
        return self._chunk

    def _usage(self) -> Json:
        usage = self.reply.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
