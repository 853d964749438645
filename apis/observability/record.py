"""What became of one request, gathered as it runs."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from tokenlane.apis.observability.logs import log_fields
from tokenlane.apis.observability.metrics import Metrics
from tokenlane.pipeline.attachment import StoredFile
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Event, Finished, Usage
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.observer import GenerationLog, RequestObserver
from tokenlane.pipeline.request import InputRequest, Timing

logger = logging.getLogger("tokenlane.requests")

_MOST_LOGS = 32


class RequestRecord(ABC):
    """What is kept for the log line, the trace and the inspector."""

    def __init__(self, request_id: str, metrics: Metrics, *, log_prompts: bool) -> None:
        self.id, self.started = request_id, time.time()
        self.metrics, self.log_prompts = metrics, log_prompts
        self.owner = ""  # stands for its API key
        self.key_name: str | None = None
        self.model_name = ""
        self.socket_id: str | None = None  # that of the handshake, if it came as a frame
        self.status = 0  # once the headers are sent
        self.failure: RequestError | None = None
        self.hung_up = False
        self.timings: list[Timing] = []
        self.prompt_tokens = self.completion_tokens = 0
        self.detailed = False  # whether the next three are filled in
        self.body = b""
        self.generations: list[GenerationLog] = []
        self.reply: list[Event] = []  # from middleware
        # A generation or the reply has ended. It is given this record, which it must not keep.
        self.on_progress: Callable[[Any], None] = lambda record: None

    @abstractmethod
    def read_file(self, file_id: str, param: str) -> StoredFile: ...

    @abstractmethod
    def take_tokens(self, count: int, *, of_prompt: bool = False) -> None:
        """From its key's quota. A prompt's are refused if none is left."""

    @property
    def outcome(self) -> str:
        if self.failure:
            return "error" if self.failure.status >= 500 else "refused"
        return "aborted" if self.hung_up or not self.status else "success"


class ModelObserver(RequestObserver):
    """Feeds one model's metrics, and the request's record."""

    def __init__(self, record: RequestRecord, name: str) -> None:
        self._record, self._measured = record, record.metrics.of(name)
        self._steps_taken = 0  # a token for each, until its choice ends and the count is known

    def for_model(self, name: str) -> "ModelObserver":
        other = copy(self)
        other._measured, other._steps_taken = self._record.metrics.of(name), 0
        return other

    def read_file(self, file_id: str, param: str) -> StoredFile:
        return self._record.read_file(file_id, param)

    def log(self, model: str, info: ModelInfo, request: InputRequest) -> GenerationLog | None:
        if not self._record.detailed or len(self._record.generations) >= _MOST_LOGS:
            return None
        self._record.generations.append(log := GenerationLog(model, info, request))
        return log

    def prepared(self, timings: Sequence[Timing], prompt: object) -> None:
        self._add_timings(timings)
        if prompt and self._record.log_prompts:
            logger.info("prompt", extra=log_fields(prompt=str(prompt)))

    def submitting(self, prompt_tokens: int) -> None:
        self._record.take_tokens(prompt_tokens, of_prompt=True)
        self._record.metrics.count_tokens(self._record.key_name, "prompt", prompt_tokens)

    def stepped(self, gap: float | None) -> None:
        if self._record.key_name:
            self._steps_taken += 1
            self._record.take_tokens(1)
        if gap is None:
            self._measured.time_to_first_token.observe(time.time() - self._record.started)
        else:
            self._measured.inter_token_latency.observe(gap)

    def ended(self, reason: str, usage: Usage, timings: Sequence[Timing], unparsed: int) -> None:
        record = self._record
        self._add_timings(timings)
        self._steps_taken -= (taken := min(self._steps_taken, usage.completion_tokens))
        record.take_tokens(usage.completion_tokens - taken)
        record.metrics.count_tokens(record.key_name, "completion", usage.completion_tokens)
        record.prompt_tokens += usage.prompt_tokens
        record.completion_tokens += usage.completion_tokens
        self._measured.count_choice(reason, usage, unparsed, time.time() - record.started)
        record.on_progress(record)

    def replied(self, events: Sequence[Event]) -> None:
        if self._record.detailed:
            self._record.reply += events
            if isinstance(events[-1], Finished):
                self._record.on_progress(self._record)

    def _add_timings(self, timings: Sequence[Timing]) -> None:
        self._record.timings += timings
        for timing in timings:
            self._measured.processor(timing.processor).observe(timing.seconds)
