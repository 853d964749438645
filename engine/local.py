"""The server's side of a model that runs in a worker process on this machine."""

import asyncio
import itertools
import logging
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from tokenlane.engine.grammar.compiler import Compiler
from tokenlane.engine.grammar.vocabulary import grammar_vocabulary
from tokenlane.engine.messages import (
    Abort,
    Compiling,
    Load,
    LoadFailed,
    LocalOptions,
    Outputs,
    Ready,
    Submit,
    Unframer,
    frame,
)
from tokenlane.pipeline.errors import ConfigError, ServerError
from tokenlane.pipeline.executor import Capabilities, Executor, GenerationRequest, Step, StepStream
from tokenlane.pipeline.model import ModelInfo

logger = logging.getLogger(__name__)

WorkerMessage = Ready | LoadFailed | Outputs


class LocalExecutor(Executor):
    options_type = LocalOptions

    def __init__(self, options: LocalOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", options.device):
            raise ConfigError(f"`device` must be auto, cpu, cuda or cuda:N, not `{options.device}`")
        options.cache_bytes()  # A fault must show before any weights load.
        self._options = options
        self._ready = Ready(model.context_length, [])
        self._healthy = False
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None
        self._ids = itertools.count()
        self._open: dict[int, asyncio.Queue[Step | ServerError]] = {}

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            context_length=self._ready.context_length, prompt_logprobs=True, grammars=True
        )

    @property
    def healthy(self) -> bool:
        return self._healthy

    def notes(self) -> list[str]:
        return self._ready.notes

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[Ready | LoadFailed] = loop.create_future()
        ours, theirs = socket.socketpair()
        self._forge, its_forge = socket.socketpair()
        self._compiler = Compiler(self._forge, lambda count: self._send(Compiling(count)))
        with theirs, its_forge:
            descriptors = [theirs.fileno(), its_forge.fileno()]
            # In a session of its own, so that Ctrl-C reaches the server alone, which then stops it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenlane.engine.worker", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._transport, _ = await loop.create_unix_connection(
            lambda: _Connection(self._receive, self._lost), sock=ours
        )
        self._send(
            Load(
                source=self.model.source,
                folder=str(self.model.folder),
                context_length=self.model.context_length,
                options=self._options,
                vocabulary=grammar_vocabulary(self.model),
            )
        )
        result = await self._loaded
        if isinstance(result, LoadFailed):
            raise ConfigError(f"cannot load `{self.model.source}`: {result.reason}")
        self._ready, self._healthy = result, not self._transport.is_closing()

    async def stop(self) -> None:
        self._healthy = False
        if self._transport:
            self._transport.abort()
        if self._process:
            self._forge.close()
            with suppress(ProcessLookupError):  # Neither it nor its forks hold anything to save.
                os.killpg(self._process.pid, signal.SIGKILL)
            await asyncio.to_thread(self._process.wait)

    async def submit(self, request: GenerationRequest) -> StepStream:
        grammar = None
        if request.constraint and self._healthy:
            grammar = await self._compiler.compile(request.constraint)
        if not self._healthy:
            raise _engine_gone()
        sequence_id = next(self._ids)
        self._send(Submit(sequence_id, msgspec.structs.replace(request, constraint=None), grammar))
        queue = self._open[sequence_id] = asyncio.Queue()
        return _Stream(queue, lambda: self._abort(sequence_id))

    def _send(self, message: msgspec.Struct) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(message))

    def _abort(self, sequence_id: int) -> None:
        if self._open.pop(sequence_id, None):
            self._send(Abort(sequence_id))

    def _receive(self, message: WorkerMessage) -> None:
        if not isinstance(message, Outputs):
            if not self._loaded.done():
                self._loaded.set_result(message)
            return
        for sequence_id, step in message.steps:
            if queue := self._open.get(sequence_id):
                queue.put_nowait(step)
                if step.finish_reason:
                    del self._open[sequence_id]
        for sequence_id, reason in message.failures:
            if queue := self._open.pop(sequence_id, None):
                queue.put_nowait(ServerError(f"Generation failed: {reason}."))

    def _lost(self) -> None:
        if not self._loaded.done():
            self._loaded.set_result(LoadFailed("its process ended, perhaps for lack of memory"))
        if self._healthy:
            logger.error("The engine process of %s has ended", self.model.source)
        self._healthy = False
        while self._open:
            self._open.popitem()[1].put_nowait(_engine_gone())


def _engine_gone() -> ServerError:
    return ServerError("The model's engine is not running.", code="engine_unavailable", status=503)


class _Connection(asyncio.Protocol):
    def __init__(self, receive: Callable[[WorkerMessage], None], lost: Callable[[], None]) -> None:
        self._receive, self._lost = receive, lost
        self._unframer: Unframer[WorkerMessage] = Unframer(msgspec.msgpack.Decoder(WorkerMessage))

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            self._receive(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()


class _Stream:
    def __init__(self, queue: asyncio.Queue[Step | ServerError], abort: Callable[[], None]) -> None:
        self._queue, self._abort = queue, abort

    async def next(self) -> Step:
        step = await self._queue.get()
        if isinstance(step, ServerError):
            raise step
        return step

    def close(self) -> None:
        self._abort()
