"""Another model, for when this one cannot answer."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Literal

from msgspec import Meta

from tokenlane import (
    Completion,
    ConfigError,
    Event,
    Generate,
    InputRequest,
    Middleware,
    ModelInfo,
    Options,
    RequestError,
    Text,
)

logger = logging.getLogger(__name__)

_Cause = Literal["down", "overloaded", "context"]


class Fallback(Middleware):
    """Sends a request to another model if this one is down, overloaded or out of context."""

    class Settings(Options, frozen=True):
        model: str
        when: tuple[_Cause, ...] = ("down", "overloaded", "context")
        wait_seconds: Annotated[float, Meta(gt=0)] | None = None  # Longer, and it is overloaded.

    options_type = Settings

    def bind(self, models: Mapping[str, ModelInfo]) -> None:
        spare = models.get(self.options.model)
        if spare is None or spare.task != "generate":
            fitting = ", ".join(f"`{name}`" for name, x in models.items() if x.task == "generate")
            raise ConfigError(f"`model` must be a served model that generates: {fitting}")
        self._same_tokens = spare.tokenizer.get_vocab() == self.model.tokenizer.get_vocab()

    async def run(self, request: InputRequest, generate: Generate) -> AsyncIterator[Event]:
        tried = request.state.get("fallback", [])  # Two models may stand in for each other.
        spare = request.copy()
        may_move = self.options.model not in tried and (
            self._same_tokens or not _names_ids(request)
        )
        events = generate(request)
        try:
            first = await self._first(events, self.options.wait_seconds if may_move else None)
            while first == Text(""):  # The model is at work, but nothing has gone out.
                yield first
                first = await anext(events)
        except RequestError as error:
            if not may_move or (cause := _cause(error)) not in self.options.when:
                raise
            logger.warning("Falling back to `%s`: %s", self.options.model, cause)
            spare.state["fallback"] = [*tried, self.options.model]
            try:
                first = await anext(events := generate(spare, model=self.options.model))
            except RequestError as other:
                raise (error if other.code == "unsupported_route" else other) from None
        yield first
        async for event in events:
            yield event

    async def _first(self, events: AsyncIterator[Event], seconds: float | None) -> Event:
        try:
            async with asyncio.timeout(seconds if "overloaded" in self.options.when else None):
                return await anext(events)
        except TimeoutError:
            raise RequestError("The model is overloaded.", status=429) from None


def _cause(error: RequestError) -> _Cause | None:
    if error.code == "context_length_exceeded":
        return "context"
    if error.status == 429:
        return "overloaded"
    # A plugin's failure is a 500 too, and a guard that has failed must not be gone around.
    return "down" if error.status >= 500 and error.code != "plugin_failed" else None


def _names_ids(request: InputRequest) -> bool:
    """Token ids, in or out, would mean something else in another vocabulary."""
    payload, sampling = request.payload, request.sampling
    given = isinstance(payload, Completion) and not isinstance(payload.prompt, str)
    scored = sampling.logprobs is not None or sampling.prompt_logprobs is not None
    return bool(given or scored or sampling.logit_bias or sampling.stop_token_ids)
