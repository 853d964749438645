"""When the server takes its worker for hung, and how long it waits before starting another."""

import asyncio
import itertools
import re
import socket
from types import SimpleNamespace

import pytest

from support.models import served
from tokenlane import ConfigError
from tokenlane.engine.local import client, executor
from tokenlane.engine.local.client import WorkerClient
from tokenlane.engine.local.messages import Load, LocalOptions, Ready, frame
from tokenlane.pipeline.executor import Statistics


class Process:
    """A worker's process, of which only its socket and its CPU time are left."""

    def __init__(self, cpu_seconds=lambda: 0.0):
        self.connection, self.its_end = socket.socketpair()
        self.compilations, self.cpu_seconds = None, cpu_seconds
        self.its_end.sendall(frame(Ready(64, [])))

    def kill(self):
        self.its_end.close()

    close = kill


async def verdict(process, *, busy=True, step_timeout=60, seconds=30, meanwhile=lambda: None):
    """What the watch says within that time, or None."""
    worker = WorkerClient(process, lambda statistics: None)
    await worker.start(Load(source="m", folder="", context_length=64, options=LocalOptions()))
    if busy:
        worker.open()
    watching = asyncio.create_task(worker.watch(step_timeout))
    for _ in range(int(seconds / 0.005)):
        meanwhile()
        if (await asyncio.wait([watching], timeout=0.005))[0]:
            break
    said = watching.result() if watching.done() else None
    watching.cancel()
    await worker.stop()
    return said


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(client, "_WATCH_SECONDS", 0.01)
    monkeypatch.setattr(client, "_FROZEN_SECONDS", 0.1)


def test_a_worker_with_work_that_uses_no_cpu_hangs():
    assert asyncio.run(verdict(Process())) == "its process hangs"


def test_one_that_computes_has_until_the_step_timeout():
    computing = Process(itertools.count(1).__next__)
    assert "`step_timeout`" in asyncio.run(verdict(computing, step_timeout=0.4))


def test_one_that_is_idle_or_reports_is_left_alone():
    assert asyncio.run(verdict(Process(), busy=False, step_timeout=0.1, seconds=0.4)) is None
    process = Process()

    def report():
        process.its_end.sendall(frame(Statistics()))

    assert asyncio.run(verdict(process, seconds=0.4, meanwhile=report)) is None


def test_one_that_ends_is_noticed():
    process = Process()
    assert asyncio.run(verdict(process, meanwhile=process.kill)) == "its process ended"


def test_the_pause_doubles_to_its_limit_and_starts_over_after_a_long_run(smol, monkeypatch, caplog):
    # How long each worker lives. None: it fails to load.
    lives = [0, None, None, None, None, 0.5, 0, 60]

    class Scripted:
        healthy = True

        def __init__(self, process, report):
            self.life, self.send = lives.pop(0), None

        async def start(self, load):
            if self.life is None:
                raise ConfigError("no memory")
            return Ready(64, [])

        async def watch(self, step_timeout):
            await asyncio.sleep(self.life)
            return "its process ended"

        async def stop(self):
            pass

    monkeypatch.setattr(executor, "WorkerProcess", lambda: SimpleNamespace(compilations=None))
    monkeypatch.setattr(executor, "WorkerClient", Scripted)
    monkeypatch.setattr(executor, "grammar_vocabulary", lambda model: None)
    monkeypatch.setattr(executor, "_FIRST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(executor, "_LONGEST_PAUSE_SECONDS", 0.3)

    async def run():
        local, reports = served(smol).executor, []
        local.report = reports.append
        await local.start()
        async with asyncio.timeout(30):
            while lives:
                await asyncio.sleep(0.01)
        await local.stop()
        return sum(report.restarts for report in reports)

    assert asyncio.run(run()) == 7
    pauses = list(map(float, re.findall(r"restarts in ([\d.]+) s", caplog.text)))
    assert pauses == [0.05, 0.1, 0.2, 0.3, 0.3, 0.05, 0.1]
    assert caplog.text.count("no memory") == 4
