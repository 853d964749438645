"""What became of one request, gathered as it runs."""

import logging
import time
from collections.abc import Sequence

from tokenlane.apis.observability.logs import log_fields
from tokenlane.apis.observability.metrics import Metrics
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.observer import RequestObserver
from tokenlane.pipeline.request import Timing

logger = logging.getLogger("tokenlane.requests")


class RequestRecord(RequestObserver):
    """Feeds its model's metrics as it goes, and keeps the rest for the log line and the trace."""

    def __init__(self, request_id: str, metrics: Metrics, *, log_prompts: bool) -> None:
        self.id, self.started = request_id, time.time()
        self.owner = ""  # stands for its API key
        self.model_name = ""
        self.status = 0  # once the headers are sent
        self.failure: RequestError | None = None
        self.hung_up = False
        self.timings: list[Timing] = []
        self.prompt_tokens = self.completion_tokens = 0
        self._metrics, self._log_prompts = metrics, log_prompts

    @property
    def outcome(self) -> str:
        if self.failure:
            return "error" if self.failure.status >= 500 else "refused"
        return "aborted" if self.hung_up or not self.status else "success"

    def name_model(self, name: str) -> None:
        """Before that model reports anything."""
        self.model_name, self._measured = name, self._metrics.of(name)

    def prepared(self, timings: Sequence[Timing], prompt: object) -> None:
        self._add_timings(timings)
        if prompt and self._log_prompts:
            logger.info("prompt", extra=log_fields(prompt=str(prompt)))

    def stepped(self, gap: float | None) -> None:
        if gap is None:
            self._measured.time_to_first_token.observe(time.time() - self.started)
        else:
            self._measured.inter_token_latency.observe(gap)

    def ended(self, reason: str, usage: Usage, timings: Sequence[Timing], unparsed: int) -> None:
        self._add_timings(timings)
        self.prompt_tokens += usage.prompt_tokens
        self.completion_tokens += usage.completion_tokens
        self._measured.count_choice(reason, usage, unparsed, time.time() - self.started)

    def _add_timings(self, timings: Sequence[Timing]) -> None:
        self.timings += timings
        for timing in timings:
            self._measured.processor(timing.processor).observe(timing.seconds)
