"""Constraints in an engine's notation, from a process that is started when first needed."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Literal

import msgspec

from tokenlane.engine.grammar.compiler import Compiler
from tokenlane.engine.grammar.vocabulary import grammar_vocabulary
from tokenlane.pipeline.constraint import Constraint
from tokenlane.pipeline.errors import RequestError, ServerError
from tokenlane.pipeline.model import ModelInfo

Notation = Literal["tag", "gbnf"]


class Translator:
    """Each grammar is also compiled here, under limits, so that none can hang a shared engine."""

    def __init__(self, model: ModelInfo, notation: Notation) -> None:
        self._model, self._notation = model, notation
        self._starting: asyncio.Task[Compiler] | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._forge: socket.socket | None = None

    async def translate(self, constraint: Constraint) -> str:
        if self._starting is None or (self._starting.done() and not self._is_running()):
            self._starting = asyncio.create_task(self._start())
        try:
            compiler = await asyncio.shield(self._starting)  # Other requests may be waiting too.
            return (await compiler.compile(constraint)).serialized.decode()
        except (RequestError, OSError) as error:
            if isinstance(error, RequestError) and self._is_running():
                raise
            message = "The process that translates grammars has ended. Try again."
            raise ServerError(message, status=503) from error

    async def stop(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        await self._end()

    def _is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def _start(self) -> Compiler:
        await self._end()
        self._forge, theirs = socket.socketpair()
        with theirs:
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tokenlane.engine.remote.translating"),
                *(self._notation, str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,  # so that Ctrl-C reaches the server alone
            )
        assert process.stdin and process.stdout
        vocabulary = await asyncio.to_thread(grammar_vocabulary, self._model)
        process.stdin.write(msgspec.msgpack.encode(vocabulary))
        process.stdin.close()
        await process.stdout.readline()  # Its imports must not count against a grammar's time.
        return Compiler(self._forge, lambda _: None)

    async def _end(self) -> None:
        if self._forge:
            self._forge.close()
        if process := self._process:
            if self._is_running():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            self._process = None
            await process.wait()
