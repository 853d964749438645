"""The server's end of a worker process."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import msgspec

from tokenlane.engine.local.messages import Abort, Load, LoadFailed, Outputs, Ready, Unframer, frame
from tokenlane.engine.local.packed_steps import MessageDecoder, PackedStep, WorkerMessage
from tokenlane.engine.local.process import WorkerProcess
from tokenlane.pipeline.audio.window import WindowTokens
from tokenlane.pipeline.errors import ConfigError, RequestError, ServerError
from tokenlane.pipeline.executor import Statistics, Step

Result = Step | PackedStep | bytes | WindowTokens | RequestError
Results = asyncio.Queue[Result]

_WATCH_SECONDS = 1
_FROZEN_SECONDS = 10  # with work to do, and no CPU time used


class WorkerClient(asyncio.Protocol):
    """Routes one worker's results to whoever waits. When it dies, all open work fails."""

    def __init__(self, process: WorkerProcess, report: Callable[[Statistics], None]) -> None:
        self.healthy = False
        self.process = process
        self._report = report
        self._unframer: Unframer[WorkerMessage] = Unframer(cast("Any", MessageDecoder()))
        self._transport: asyncio.Transport | None = None
        self._ids = itertools.count()
        self._open: dict[int, Results] = {}
        self.on_wanted_tools: Callable[[int, list[str]], None] = lambda work_id, names: None
        self._lost = asyncio.Event()
        self._heard = False

    async def start(self, load: Load) -> Ready:
        loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[Ready | LoadFailed] = loop.create_future()
        self._transport, _ = await loop.create_unix_connection(
            lambda: self, sock=self.process.connection
        )
        self.send(load)
        result = await self._loaded
        if isinstance(result, LoadFailed):
            raise ConfigError(f"cannot load `{load.source}`: {result.reason}")
        self.healthy = not self._transport.is_closing()
        return result

    async def watch(self, step_timeout: float) -> str:
        """Returns once it has died or hangs, saying which."""
        spoke = worked = time.monotonic()
        cpu_seconds = 0.0
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._lost.wait(), _WATCH_SECONDS)
                return "its process ended"
            now = time.monotonic()
            if self._heard or not self._open:
                spoke, worked, self._heard = now, now, False
            elif cpu_seconds != (cpu_seconds := self.process.cpu_seconds()):
                worked = now
            if now - worked > _FROZEN_SECONDS:
                return "its process hangs"
            if now - spoke > step_timeout:
                return f"a step took over {step_timeout:g} seconds (`step_timeout`)"

    async def stop(self) -> None:
        self.healthy = False
        self.process.kill()
        if self._transport:
            self._transport.abort()
            await self._lost.wait()
        await asyncio.to_thread(self.process.close)

    def check_health(self) -> None:
        if not self.healthy:
            raise gone()

    def open(self) -> tuple[int, Results]:
        """An id for a new piece of work, and where its results will come."""
        self.check_health()
        work_id = next(self._ids)
        self._open[work_id] = asyncio.Queue()
        return work_id, self._open[work_id]

    def abort(self, work_id: int) -> None:
        if self._open.pop(work_id, None):
            self.send(Abort(work_id))

    def fail(self, work_id: int, error: RequestError) -> None:
        self._deliver(work_id, error, last=False)
        self.abort(work_id)

    def send(self, message: msgspec.Struct) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(message))

    def data_received(self, data: bytes) -> None:
        self._heard = True
        for message in self._unframer.feed(data):
            if isinstance(message, Outputs):
                for work_id, step in message.steps:
                    self._deliver(work_id, step, last=bool(step.finish_reason))
                for work_id, vector in message.vectors:
                    self._deliver(work_id, vector)
                for work_id, tokens in message.windows:
                    self._deliver(work_id, tokens)
                for work_id, reason in message.failures:
                    self._deliver(work_id, _failure(reason, work_id in message.dead_ends))
                for work_id, names in message.wanted_tools:
                    self.on_wanted_tools(work_id, names)
            elif isinstance(message, Statistics):
                self._report(message)
            elif not self._loaded.done():
                self._loaded.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._loaded.done():
            self._loaded.set_result(LoadFailed("its process ended, perhaps for lack of memory"))
        self._lost.set()
        self.healthy = False
        for work_id in list(self._open):
            self._deliver(work_id, gone())

    def _deliver(self, work_id: int, result: Result, last: bool = True) -> None:
        if results := self._open.pop(work_id, None) if last else self._open.get(work_id):
            results.put_nowait(result)


def gone() -> ServerError:
    return ServerError("The model's engine is not running.", code="engine_unavailable", status=503)


def _failure(reason: str, dead_end: bool) -> RequestError:
    message = f"Generation failed: {reason}."
    if dead_end:
        return RequestError(message, code="constraint_not_satisfied", status=422)
    return ServerError(message)
