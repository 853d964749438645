"""Keeps a batch's lines out of the way of live requests, in an engine that knows no priority."""

import asyncio
from collections.abc import Callable

from tokenlane.engine.remote.stream import RemoteStream
from tokenlane.pipeline.executor import Step

_SPARED = 1  # so that a batch goes on under any load


class BackgroundGate:
    """While a live request waits for its first token, the lines that have none stand aside."""

    def __init__(self) -> None:
        self._live = 0
        self._streams: dict[BackgroundStream, None] = {}  # those not begun, oldest first

    def live(self, stream: RemoteStream) -> RemoteStream:
        self._live += 1
        stream.first_step.add_done_callback(self._live_begun)
        if self._live == 1:
            for each in list(self._streams)[_SPARED:]:
                each.withdraw()
        return stream

    def background(self, send: Callable[[], RemoteStream]) -> "BackgroundStream":
        self._streams[stream := BackgroundStream(send, self._leave)] = None
        if not self._live or len(self._streams) <= _SPARED:
            stream.send()
        return stream

    def _live_begun(self, _: object) -> None:
        self._live -= 1
        self._resume()

    def _leave(self, stream: "BackgroundStream") -> None:
        self._streams.pop(stream, None)
        self._resume()

    def _resume(self) -> None:
        for stream in list(self._streams)[: _SPARED if self._live else None]:
            stream.send()


class BackgroundStream:
    """Until its first step it can be taken back from the engine's queue, and sent again."""

    def __init__(
        self, send: Callable[[], RemoteStream], on_leave: Callable[["BackgroundStream"], None]
    ) -> None:
        self._send, self._on_leave = send, on_leave
        self._stream: RemoteStream | None = None
        self._begun = asyncio.Event()

    def send(self) -> None:
        if self._stream is None:
            self._stream = self._send()
            self._stream.first_step.add_done_callback(self._first_step_done)

    def withdraw(self) -> None:
        if self._stream and not self._stream.first_step.done():
            self._stream.close()
            self._stream = None

    async def next(self) -> Step:
        await self._begun.wait()
        assert self._stream is not None
        return await self._stream.next()

    def close(self) -> None:
        self._on_leave(self)
        if self._stream:
            self._stream.close()

    def _first_step_done(self, task: "asyncio.Task[Step]") -> None:
        if self._stream and task is self._stream.first_step:
            self._begun.set()
            self._on_leave(self)
