"""The server's end of a worker process."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import msgspec

from tokenlane.engine.messages import Abort, Load, LoadFailed, Outputs, Ready, Unframer, frame
from tokenlane.pipeline.errors import ConfigError, ServerError
from tokenlane.pipeline.executor import Step

logger = logging.getLogger(__name__)

WorkerMessage = Ready | LoadFailed | Outputs
Results = asyncio.Queue[Step | bytes | ServerError]


class Worker(asyncio.Protocol):
    def __init__(self) -> None:
        self.healthy = False
        self._unframer: Unframer[WorkerMessage] = Unframer(msgspec.msgpack.Decoder(WorkerMessage))
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None
        self._ids = itertools.count()
        self._open: dict[int, Results] = {}

    async def start(self, load: Load) -> Ready:
        loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[Ready | LoadFailed] = loop.create_future()
        ours, theirs = socket.socketpair()
        self.forge, its_forge = socket.socketpair()
        with theirs, its_forge:
            descriptors = [theirs.fileno(), its_forge.fileno()]
            # In a session of its own, so that Ctrl-C reaches the server alone, which then stops it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenlane.engine.worker", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=ours)
        self.send(load)
        result = await self._loaded
        if isinstance(result, LoadFailed):
            raise ConfigError(f"cannot load `{load.source}`: {result.reason}")
        self.healthy = not self._transport.is_closing()
        return result

    async def stop(self) -> None:
        self.healthy = False
        if self._transport:
            self._transport.abort()
        if self._process:
            self.forge.close()
            with suppress(ProcessLookupError):  # Neither it nor its forks hold anything to save.
                os.killpg(self._process.pid, signal.SIGKILL)
            await asyncio.to_thread(self._process.wait)

    def check_health(self) -> None:
        if not self.healthy:
            raise _gone()

    def open(self) -> tuple[int, Results]:
        """An id for a new piece of work, and where its results will come."""
        self.check_health()
        work_id = next(self._ids)
        self._open[work_id] = asyncio.Queue()
        return work_id, self._open[work_id]

    def abort(self, work_id: int) -> None:
        if self._open.pop(work_id, None):
            self.send(Abort(work_id))

    def send(self, message: msgspec.Struct) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(message))

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            if isinstance(message, Outputs):
                for work_id, step in message.steps:
                    self._deliver(work_id, step, last=bool(step.finish_reason))
                for work_id, vector in message.vectors:
                    self._deliver(work_id, vector)
                for work_id, reason in message.failures:
                    self._deliver(work_id, ServerError(f"Generation failed: {reason}."))
            elif not self._loaded.done():
                self._loaded.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._loaded.done():
            self._loaded.set_result(LoadFailed("its process ended, perhaps for lack of memory"))
        if self.healthy:
            logger.error("A model's engine process has ended")
        self.healthy = False
        for work_id in list(self._open):
            self._deliver(work_id, _gone())

    def _deliver(self, work_id: int, result: Step | bytes | ServerError, last: bool = True) -> None:
        if results := self._open.pop(work_id, None) if last else self._open.get(work_id):
            results.put_nowait(result)


def _gone() -> ServerError:
    return ServerError("The model's engine is not running.", code="engine_unavailable", status=503)
