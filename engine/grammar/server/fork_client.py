"""The server's end of a grammar fork server."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress

import msgspec

from tokenlane.engine.grammar.server.vocabulary import grammar_vocabulary
from tokenlane.pipeline.model import ModelInfo


class ForkServerClient:
    """Starts one when it has none, or when the one that it had is gone."""

    def __init__(self, model: ModelInfo, *command: str) -> None:
        """`command`: the module that runs one, and its arguments."""
        self._model, self._command = model, command
        self._requests: socket.socket | None = None
        self._starting: asyncio.Task[None] | None = None
        self._process: asyncio.subprocess.Process | None = None

    async def use(self, requests: socket.socket) -> None:
        """One that a worker forks."""
        await self.stop()
        self._requests = requests

    async def open_job(self) -> socket.socket:
        """To a new child. Raises `OSError` if no fork server can be had."""
        with suppress(OSError):
            return self._open_job()
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._start())
        await asyncio.wait([self._starting])  # Other requests may be waiting too.
        return self._open_job()

    async def stop(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        await self._end()

    def _open_job(self) -> socket.socket:
        if self._requests is None:
            raise ConnectionError("there is no fork server")
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._requests, [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    async def _start(self) -> None:
        await self._end()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", *self._command, str(theirs.fileno())),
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
        self._requests = ours

    async def _end(self) -> None:
        if self._requests:
            self._requests.close()
        self._requests, process, self._process = None, self._process, None
        if process:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
