"""Another attempt, for a reply that fails its checks."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta

from tokenlane import (
    Chat,
    Event,
    Generate,
    InputRequest,
    Message,
    Middleware,
    Options,
    RequestError,
    Text,
    collect,
)

_QUOTED_CHARACTERS = 2000


class Retry(Middleware):
    """Generates again when a reply fails its schema, or a tool call is invalid."""

    class Settings(Options, frozen=True):
        attempts: Annotated[int, Meta(ge=1, le=16)] = 3  # in all

    options_type = Settings

    async def run(self, request: InputRequest, generate: Generate) -> AsyncIterator[Event]:
        attempts = self.options.attempts if request.output.format or request.output.tools else 1
        note = ""
        for number in range(attempts):
            # Nothing can follow the last, so it streams, and ends as it would without this.
            last, held = number == attempts - 1, list[Event]()
            attempt = _attempt(request, number, note) if attempts > 1 else request
            attempt.output.check_calls |= not last
            try:
                async for event in generate(attempt):
                    if last or not held:  # An empty text opens the stream, for its keep-alives.
                        yield event if last else Text("")
                    if not last:
                        held.append(event)
            except RequestError as error:
                too_long = note and error.code == "context_length_exceeded"
                if last or not (too_long or error.code == "constraint_not_satisfied"):
                    raise
                note = "" if too_long else _note(held, error)
                continue
            for event in held:
                yield event
            return


def _note(failed: list[Event], error: Exception) -> str:
    _, text, calls = collect(failed)
    wrote = "\n".join([text, *(f"{start.name}({arguments})" for start, arguments in calls)])
    return f"Your last attempt was:\n{wrote.strip()[:_QUOTED_CHARACTERS]}\n{error}\nTry again."


def _attempt(request: InputRequest, number: int, note: str) -> InputRequest:
    """The same prompt and seed would give the same reply."""
    attempt = request.copy()
    chat, sampling = attempt.payload, attempt.sampling
    if sampling.seed is not None:
        sampling.seed += number << 32
    if note and isinstance(chat, Chat) and chat.add_generation_prompt:
        chat.messages.append(Message(role="user", content=note))
        if sampling.max_tokens:  # The client left no room for the note.
            sampling.token_ceiling, sampling.max_tokens = sampling.max_tokens, None
    return attempt
