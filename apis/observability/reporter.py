"""Each finished request as a count, a trace and a log line."""

import logging
import time
from collections.abc import Mapping

from tokenlane.apis.observability.logs import log_fields
from tokenlane.apis.observability.metrics import Metrics
from tokenlane.apis.observability.record import RequestRecord
from tokenlane.apis.observability.settings import ObservabilitySettings
from tokenlane.apis.observability.tracing import Tracing

logger = logging.getLogger("tokenlane.requests")

_POLLED = ("/health", "/metrics", "/inspect/requests")


class RequestReporter:
    """Leaves out the routes that monitors poll."""

    def __init__(self, settings: ObservabilitySettings, metrics: Metrics) -> None:
        self._metrics, self.logs = metrics, settings.log_requests
        self._tracing = Tracing() if settings.tracing else None

    def report(
        self, record: RequestRecord, method: str, route: str, headers: Mapping[bytes, bytes]
    ) -> None:
        if route in _POLLED:
            return
        self._metrics.requests.labels(record.model_name, route, record.outcome, record.status).inc()
        if record.key_name:
            self._metrics.key_requests.labels(record.key_name, record.outcome, record.status).inc()
        if self._tracing:
            self._tracing.export(record, method, route, headers)
        if self.logs:
            fields = log_fields(
                method=method,
                route=route,
                socket=record.socket_id,
                status=record.status or None,
                outcome=record.outcome,
                error=record.failure and record.failure.code,
                seconds=round(time.time() - record.started, 3),
                model=record.model_name or None,
                key=record.key_name,
                owner=record.owner[:8] or None,
                prompt_tokens=record.prompt_tokens or None,
                completion_tokens=record.completion_tokens or None,
            )
            logger.info("request", extra=fields)
