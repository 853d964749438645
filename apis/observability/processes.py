"""The health of the server's own processes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

import psutil
from prometheus_client import Metric, ProcessCollector
from prometheus_client.registry import Collector

_TICK_SECONDS = 0.05
_NOT_SUMMED = ("process_start_time_seconds", "process_max_fds")


async def watch_loop_lag(observe: Callable[[float], None]) -> None:
    """How late the event loop wakes, until cancelled. Every request is held up by as much."""
    while True:
        due = time.monotonic() + _TICK_SECONDS
        await asyncio.sleep(_TICK_SECONDS)
        observe(max(time.monotonic() - due, 0))


class WorkersCollector(Collector):
    """The usual `process_*` metrics, over this worker, its supervisor and its siblings."""

    def collect(self) -> Iterator[Metric]:
        supervisor = psutil.Process().parent() or psutil.Process()
        found: dict[str, list[Metric]] = {}
        for process in (supervisor, *supervisor.children()):
            for metric in ProcessCollector(pid=partial(int, process.pid), registry=None).collect():
                found.setdefault(metric.name, []).append(metric)
        for name, metrics in found.items():
            values = [metric.samples[0].value for metric in metrics]
            total = min(values) if name in _NOT_SUMMED else sum(values)
            metrics[0].samples[0] = metrics[0].samples[0]._replace(value=total)
            yield metrics[0]
