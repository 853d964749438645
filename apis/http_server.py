"""uvicorn, with limits on slow clients and an orderly end."""

import asyncio
import signal
import socket
from contextlib import suppress
from types import FrameType
from typing import Any

import msgspec
import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tokenlane.apis.errors import error_body
from tokenlane.apis.gate import Gate
from tokenlane.pipeline.errors import RequestError

_MOST_HEADER_BYTES = 256 << 10
_UNSENT_BYTES = 128 << 10  # The kernel would hold megabytes, and hide a client that has stopped.
_INTERRUPTED_SECONDS = 1  # After Ctrl-C, somebody is waiting at the terminal.
_LAST_WORDS_SECONDS = 2


class HttpServer(uvicorn.Server):
    def __init__(self, gate: Gate) -> None:
        super().__init__(
            uvicorn.Config(
                gate, http=_Connection, ws="none", lifespan="on", log_config=None, access_log=False
            )
        )
        self._gate, self._drain_seconds = gate, gate.settings.drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._drain_seconds = min(self._drain_seconds, _INTERRUPTED_SECONDS)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.drain(self._drain_seconds)
        self.config.timeout_graceful_shutdown = int(self._drain_seconds) + _LAST_WORDS_SECONDS
        await super().shutdown(sockets)


class _Connection(HttpToolsProtocol):
    def __init__(self, config: uvicorn.Config, *arguments: Any, **options: Any) -> None:
        super().__init__(config, *arguments, **options)
        assert isinstance(config.app, Gate)
        self._limits = config.app.settings.limits
        self._sending: asyncio.TimerHandle | None = None
        self._reading: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = 0  # None while a body comes

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(OSError, AttributeError):
            option = (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            transport.get_extra_info("socket").setsockopt(*option)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._sending)
        _cancel(self._reading)

    def data_received(self, data: bytes) -> None:
        counted = self._header_bytes
        if counted is not None:
            self._header_bytes = counted + len(data)
        self._await_request()
        super().data_received(data)
        if counted and self._header_bytes and counted > _MOST_HEADER_BYTES:
            self._refuse(431, f"The headers are over the limit of {_MOST_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        _cancel(self._sending)
        self._sending, self._header_bytes = None, 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._reading)

    def _await_request(self) -> None:
        seconds = self._limits.send_seconds
        message = f"The request took over {seconds:g} seconds to send (`limits.send_seconds`)."
        self._sending = self._sending or self.loop.call_later(seconds, self._refuse, 408, message)

    def _watch_reader(self, before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if before is not None and unsent >= before:
            self.transport.abort()
        else:
            seconds = self._limits.read_seconds
            self._reading = self.loop.call_later(seconds, self._watch_reader, unsent)

    def _refuse(self, status: int, message: str) -> None:
        cycle = self.cycle
        # A reply under way must not be broken into, and an idle connection is owed none.
        answered = (
            cycle
            and cycle.response_started
            and (self._header_bytes is None or not cycle.response_complete)
        )
        if not answered and self._header_bytes != 0:
            refusal = RequestError(message, code="limit_exceeded", status=status)
            if cycle and not cycle.response_started and "call" in cycle.scope["state"]:
                cycle.scope["state"]["call"].failure = refusal
            body = msgspec.json.encode(error_body(refusal))
            head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
            self.transport.write(STATUS_LINE[status] + head % len(body) + b"\r\n\r\n" + body)
        self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
