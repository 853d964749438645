"""Prometheus metrics, with vLLM's names under our prefix."""

import os
from collections.abc import Sequence
from functools import cache, partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from tokenlane.apis.observability.processes import WorkersCollector
from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.executor import Fallback, Statistics
from tokenlane.pipeline.served_model import ServedModel

# prometheus-client reads this when it is imported, and then keeps its values in files there.
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_WAITS = (0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_GAPS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 5, 10, 40)
_LAGS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_WORK = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, once for each choice.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens that were looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found there.",
    "num_preemptions": "Sequences that gave up their KV cache, to be computed again.",
    "engine_restarts": "Restarts of a local engine.",
    "engine_steps": "Steps of a local engine.",
    "engine_overlapped_steps": "Those launched before the last one's tokens had come back.",
    "parse_failures": "Tool calls that began but could not be read, and stayed text.",
    "validation_failures": "Finished replies that did not satisfy their constraint.",
}
_GAUGES = {
    "num_requests_running": "Sequences in the engine's batch.",
    "num_requests_waiting": "Sequences that wait for the engine.",
    "kv_cache_usage_perc": "The share of the KV cache that sequences hold, from 0 to 1.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From a request's arrival to its first token.", _WAITS),
    "inter_token_latency_seconds": ("Between two steps that gave a choice tokens.", _GAPS),
    "e2e_request_latency_seconds": ("From a request's arrival to the end of a choice.", _WAITS),
    "request_queue_time_seconds": ("From reaching the engine to joining its batch.", _WAITS),
}


class Metrics:
    """One server process's registry. With several, `text` gives the sum of all."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        by_model = ["model_name"]
        self.counters = {
            name: Counter(f"tokenlane:{name}", text, by_model, registry=registry)
            for name, text in _COUNTERS.items()
        }
        self.gauges = {
            name: Gauge(
                f"tokenlane:{name}", text, by_model, registry=registry, multiprocess_mode="sum"
            )
            for name, text in _GAUGES.items()
        }
        self.histograms = {
            name: Histogram(f"tokenlane:{name}", text, by_model, registry=registry, buckets=buckets)
            for name, (text, buckets) in _HISTOGRAMS.items()
        }
        self.requests = Counter(
            "tokenlane:requests",
            "HTTP requests, by outcome: success, refused, error or aborted.",
            [*by_model, "route", "outcome", "status"],
            registry=registry,
        )
        self.choices = Counter(
            "tokenlane:request_success",
            "Choices that ended, by finish reason, or as abort, error or invalid.",
            [*by_model, "finished_reason"],
            registry=registry,
        )
        self.processors = Histogram(
            "tokenlane:processor_time_seconds",
            "A processor's work on one prompt or one choice.",
            [*by_model, "processor"],
            registry=registry,
            buckets=_WORK,
        )
        self.fallbacks = Gauge(
            "tokenlane:engine_fallback",
            "1 if a local engine runs without this, and so more slowly. Its start-up says why.",
            [*by_model, "without"],
            registry=registry,
            multiprocess_mode="max",
        )
        self.key_requests = Counter(
            "tokenlane:key_requests",
            "HTTP requests of each named API key.",
            ["key", "outcome", "status"],
            registry=registry,
        )
        self._key_tokens = Counter(
            "tokenlane:key_tokens",
            "Prompt and completion tokens of each named API key.",
            ["key", "kind"],
            registry=registry,
        )
        self.loop_lag = Histogram(
            "tokenlane:event_loop_lag_seconds",
            "How late the event loop ran a timer, sampled twenty times a second.",
            registry=registry,
            buckets=_LAGS,
        )
        self._models: dict[str, ModelMetrics] = {}
        self.watch(models)

    def watch(self, models: Sequence[ServedModel]) -> None:
        """Those that are served from now on. Earlier ones keep their series."""
        for model in models:
            if model.name not in self._models:
                self._models[model.name] = ModelMetrics(self, model.name)
        for model in reversed(models):  # An engine that several names share reports as the first.
            model.executor.report = self._models[model.name].take

    def of(self, name: str) -> "ModelMetrics":
        return self._models[name]

    def count_tokens(self, key_name: str | None, kind: str, count: int) -> None:
        if key_name:
            self._key_tokens.labels(key_name, kind).inc(count)

    def text(self) -> bytes:
        if SHARED_FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        MultiProcessCollector(everyone := CollectorRegistry())  # type: ignore[no-untyped-call]
        everyone.register(WorkersCollector())
        return generate_latest(everyone)


class ModelMetrics:
    """One model's series, labelled once so that a token costs no look-up."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._counters = {key: each.labels(name) for key, each in metrics.counters.items()}
        self._gauges = {key: each.labels(name) for key, each in metrics.gauges.items()}
        self._times = {key: each.labels(name) for key, each in metrics.histograms.items()}
        self._choices = partial(metrics.choices.labels, name)
        self._fallback = partial(metrics.fallbacks.labels, name)
        self.time_to_first_token = self._times["time_to_first_token_seconds"]
        self.inter_token_latency = self._times["inter_token_latency_seconds"]
        self.processor = cache(partial(metrics.processors.labels, name))

    def count_choice(self, reason: str, usage: Usage, unparsed: int, seconds: float) -> None:
        self._choices(reason).inc()
        self._times["e2e_request_latency_seconds"].observe(seconds)
        self._add(
            prompt_tokens=usage.prompt_tokens,
            generation_tokens=usage.completion_tokens,
            prefix_cache_queries=usage.prompt_tokens,
            prefix_cache_hits=usage.cached_tokens,
            parse_failures=unparsed,
            validation_failures=reason == "invalid",
        )

    def take(self, statistics: Statistics) -> None:
        self._gauges["num_requests_running"].set(statistics.running)
        self._gauges["num_requests_waiting"].set(statistics.waiting)
        self._gauges["kv_cache_usage_perc"].set(statistics.cache_usage)
        self._add(
            num_preemptions=statistics.preemptions,
            engine_restarts=statistics.restarts,
            engine_steps=statistics.steps,
            engine_overlapped_steps=statistics.overlapped_steps,
        )
        if statistics.fallbacks is not None:
            for kind in get_args(Fallback):
                self._fallback(kind).set(kind in statistics.fallbacks)
        for seconds in statistics.queue_seconds:
            self._times["request_queue_time_seconds"].observe(seconds)

    def _add(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            if amount:
                self._counters[name].inc(amount)
