"""One HTTP request: who sent it, and what became of it."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, TypeVar

from litestar.connection import ASGIConnection
from litestar.types import Send

from tokenlane.apis.logs import log_fields
from tokenlane.apis.metrics import Metrics
from tokenlane.apis.settings import ApiSettings
from tokenlane.pipeline.caller import Caller
from tokenlane.pipeline.errors import RequestError, ServerError
from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.model import Task
from tokenlane.pipeline.request import Timing
from tokenlane.pipeline.served import ServedModel, select_model

logger = logging.getLogger("tokenlane.requests")

T = TypeVar("T")
R = TypeVar("R")

_INLINE_BYTES = 64 << 10  # A body this small is read sooner than a thread wakes.
_GAPS_AT_ONCE = 32


class Call(Caller):
    def __init__(
        self,
        request_id: str,
        models: Sequence[ServedModel],
        settings: ApiSettings,
        metrics: Metrics,
        send: Send,
    ) -> None:
        self.send = send  # straight to the connection, for the chunks of a stream
        self.id, self.settings, self.limits = request_id, settings, settings.limits
        self.started = time.time()
        self.token_limit = settings.limits.counted_tokens
        self.owner = ""  # stands for its API key
        self.body_bytes = 0
        self.model_name = ""
        self.status = 0  # once the headers are sent
        self.failure: RequestError | None = None
        self.hung_up = False
        self.work: asyncio.Task[None] | None = None
        self.timings: list[Timing] = []
        self.prompt_tokens = self.completion_tokens = 0
        self._gaps: list[float] = []
        self._models, self._metrics = models, metrics

    @property
    def outcome(self) -> str:
        if self.failure:
            return "error" if self.failure.status >= 500 else "refused"
        return "aborted" if self.hung_up or not self.status else "success"

    def add_salt(self, given: str) -> None:
        # A lone key has nobody to hide from, and for some engines a salt means no cache at all.
        owner = self.owner if len(self.settings.api_keys) > 1 else ""
        if owner or given:
            self.cache_salt = blake2b(
                given.encode(), key=owner.encode(), digest_size=16
            ).hexdigest()

    def model(self, name: str | None, task: Task | None = None) -> ServedModel:
        """Working for this request."""
        model = select_model(self._models, name, task)
        self.model_name, self._measured = model.name, self._metrics.of(model.name)
        return replace(model, caller=self)

    async def read(self, reader: Callable[[T], R], value: T) -> R:
        """Off the event loop, if the body is large."""
        small = self.body_bytes <= _INLINE_BYTES
        return reader(value) if small else await asyncio.to_thread(reader, value)

    def interrupt(self) -> None:
        self.failure = ServerError("The server is shutting down.", code="shutting_down", status=503)
        if self.work:
            self.work.cancel()

    def prepared(self, timings: Sequence[Timing], prompt: object) -> None:
        self._record(timings)
        if prompt and self.settings.log_prompts:
            logger.info("prompt", extra=log_fields(prompt=str(prompt)))

    def stepped(self, gap: float | None) -> None:
        if gap is None:
            self._measured.time_to_first_token.observe(time.time() - self.started)
        else:
            self._gaps.append(gap)
            if len(self._gaps) >= _GAPS_AT_ONCE:
                self._observe_gaps()

    def ended(self, reason: str, usage: Usage, timings: Sequence[Timing], unparsed: int) -> None:
        self._record(timings)
        self._observe_gaps()
        self.prompt_tokens += usage.prompt_tokens
        self.completion_tokens += usage.completion_tokens
        self._measured.count_choice(reason, usage, unparsed, time.time() - self.started)

    def _observe_gaps(self) -> None:
        self._measured.inter_token_latency.observe_all(self._gaps)
        self._gaps.clear()

    def _record(self, timings: Sequence[Timing]) -> None:
        self.timings += timings
        for timing in timings:
            self._measured.processor(timing.processor).observe(timing.seconds)


def call_of(connection: ASGIConnection[Any, Any, Any, Any]) -> Call:
    call: Call = connection.scope["state"]["call"]
    return call
