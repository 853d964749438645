"""A reply as a message, or as the events that add up to the same message."""

import asyncio
import secrets
from collections.abc import AsyncGenerator

from tokenlane.apis.anthropic.dialect import named_event
from tokenlane.apis.anthropic.writer import BlockWriter
from tokenlane.apis.openai.common.annotations import plugin_data
from tokenlane.pipeline.events import Annotation, Event, Finished, Refusal
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.served_model import ServedModel


class MessageEncoder:
    """Writes one reply, once."""

    def __init__(
        self,
        model: ServedModel,
        reply: Reply,
        writer: BlockWriter,
        reports: Json,
        *,
        ceiling: int | None,
        patience: float,
    ) -> None:
        """`reports` are further fields. A stream's start waits `patience` seconds for its usage."""
        self._reply, self._choice, self._writer = reply, reply.choices[0], writer
        self._reports, self._ceiling, self._patience = reports, ceiling, patience
        self._context_length = model.executor.capabilities.context_length
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }
        self._noted: list[Event] = []

    async def whole(self) -> Json:
        while not self._choice.finished:
            self._feed(await self._choice.next())
        return self._message(self._writer.content, self._ending())

    async def stream(self) -> AsyncGenerator[bytes, None]:
        # Some clients read the input's usage only from the start, and the first step tells how
        # much of that was cached.
        first = asyncio.create_task(self._choice.next())
        try:
            await asyncio.wait([first], timeout=self._patience)
            unfinished = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details"))
            yield named_event({"type": "message_start", "message": self._message([], unfinished)})
            events = await first
        finally:
            if not first.cancel() and not first.cancelled():
                first.exception()  # After a hang-up nobody else would look at it.
        while True:
            if written := self._feed(events):
                yield b"".join(map(named_event, written))
            if self._choice.finished:
                break
            events = await self._choice.next()
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield named_event(delta | self._reports) + named_event({"type": "message_stop"})

    def failure(self, error: Json) -> bytes:
        return named_event(error)

    def _feed(self, events: list[Event]) -> list[Json]:
        self._noted += (x for x in events if isinstance(x, Refusal | Annotation | Finished))
        return self._writer.feed(events)

    def _message(self, content: list[Json], ending: Json) -> Json:
        return {**self._head, "content": content, **ending, "usage": self._usage(), **self._reports}

    def _ending(self) -> Json:
        finished = self._noted[-1]
        assert isinstance(finished, Finished)
        refusal = "".join(event.text for event in self._noted if isinstance(event, Refusal))
        reason = "refusal" if refusal else self._stop_reason(finished)
        details = {"type": "refusal", "category": None, "explanation": refusal or None}
        return {
            "stop_reason": reason,
            "stop_sequence": finished.stop_string if reason == "stop_sequence" else None,
            "stop_details": details if reason == "refusal" else None,
        } | plugin_data(self._noted)

    def _stop_reason(self, finished: Finished) -> str:
        match finished.reason:
            case "stop":
                return "stop_sequence" if finished.stop_string else "end_turn"
            case "length":
                usage = finished.usage
                full = usage.prompt_tokens + usage.completion_tokens >= self._context_length
                early = usage.completion_tokens < (self._ceiling or 0)
                return "model_context_window_exceeded" if full and early else "max_tokens"
        return "tool_use" if finished.reason == "tool_calls" else "refusal"

    def _usage(self) -> Json:
        usage = self._reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
