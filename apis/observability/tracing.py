"""OpenTelemetry spans: one for each request, and under it one for each processor."""

from collections.abc import Mapping

from tokenlane.apis.observability.record import RequestRecord
from tokenlane.pipeline.errors import ConfigError


class Tracing:
    """Spans are written once a request is over, from times that may come from other processes."""

    def __init__(self) -> None:
        try:
            from opentelemetry import propagate, trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise ConfigError(
                "`server.tracing` needs the `otel` extra: pip install '.[otel]'"
            ) from None
        self._trace, self._extract = trace, propagate.extract
        service = Resource.create({"service.name": "tokenlane"})
        provider = TracerProvider(resource=service.merge(OTELResourceDetector().detect()))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = provider.get_tracer("tokenlane")

    def export(
        self, record: RequestRecord, method: str, route: str, headers: Mapping[bytes, bytes]
    ) -> None:
        trace = self._trace
        carrier = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()
        }
        whole = self._tracer.start_span(
            f"{method} {route}",
            self._extract(carrier),
            trace.SpanKind.SERVER,
            {
                "http.request.method": method,
                "http.route": route,
                "http.response.status_code": record.status,
                "gen_ai.request.model": record.model_name,
                "gen_ai.usage.input_tokens": record.prompt_tokens,
                "gen_ai.usage.output_tokens": record.completion_tokens,
                "tokenlane.request_id": record.id,
                "tokenlane.key": record.key_name or "",
                "tokenlane.outcome": record.outcome,
            },
            start_time=_nanoseconds(record.started),
        )
        if record.outcome == "error":
            whole.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(whole)
        for timing in record.timings:
            start = _nanoseconds(timing.started)
            span = self._tracer.start_span(timing.processor, inside, start_time=start)
            span.end(start + _nanoseconds(timing.seconds))
        whole.end()


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
