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
    collect,
)

_QUOTED_CHARACTERS = 2000


class Retry(Middleware):
    """Generates again when a reply fails its schema, or a tool call is invalid."""

    class Settings(Options, frozen=True):
        attempts: Annotated[int, Meta(ge=1, le=16)] = 3  # in all

    options_type = Settings

    async def run(self, request: InputRequest, generate: Generate) -> AsyncIterator[Event]:
        attempt, checked = request, request.output.format or request.output.tools
        if checked:
            attempt = request.copy()
        for number in range(1, self.options.attempts if checked else 0):
            attempt.output.check_calls, held = True, []
            try:
                async for event in generate(attempt):
                    held.append(event)
            except RequestError as error:
                if error.code != "constraint_not_satisfied":
                    raise
                attempt = _corrected(request, number, held, error)
                continue
            for event in held:
                yield event
            return
        # Nothing can follow the last, so it streams, and ends as it would without this.
        async for event in generate(attempt):
            yield event


def _corrected(
    request: InputRequest, number: int, failed: list[Event], error: Exception
) -> InputRequest:
    """The same prompt and seed would give the same reply."""
    attempt = request.copy()
    if attempt.sampling.seed is not None:
        attempt.sampling.seed += number << 32
    if isinstance(chat := attempt.payload, Chat) and chat.add_generation_prompt:
        _, text, calls = collect(failed)
        wrote = "\n".join([text, *(f"{start.name}({arguments})" for start, arguments in calls)])
        note = f"Your last attempt was:\n{wrote.strip()[:_QUOTED_CHARACTERS]}\n{error}\nTry again."
        chat.messages.append(Message(role="user", content=note))
    return attempt
