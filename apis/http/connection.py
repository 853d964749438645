"""Limits on clients that send or read slowly, and on the size of headers. uvicorn has none."""

import asyncio
import socket
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

import httptools
import msgspec
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenlane.apis.http.admission import ON_OPEN, AdmissionMiddleware
from tokenlane.apis.http.context import RequestContext
from tokenlane.pipeline.errors import RequestError

_MOST_HEADER_BYTES = 256 << 10
_UNSENT_BYTES = 128 << 10  # The kernel would hold megabytes, and hide a client that has stopped.
_EARNS_TIME_BYTES = 8 << 20  # Each such piece of a body has `send_seconds` of its own.
_HEAD = (
    "HTTP/1.1 {0.value} {0.phrase}\r\n"
    "content-type: application/json\r\nconnection: close\r\ncontent-length: {1}\r\n\r\n"
)


class LimitedConnection(asyncio.Protocol):
    """Passes everything on to uvicorn's protocol. A parser of its own tells where requests end."""

    def __init__(self, config: uvicorn.Config, app_state: dict[str, Any], **options: Any) -> None:
        assert isinstance(config.app, AdmissionMiddleware)
        self._admission = config.app
        options |= {"config": config, "app_state": app_state | {ON_OPEN: self._opened}}
        self._inner = HttpToolsProtocol(**options)
        self._parser = httptools.HttpRequestParser(self)
        self._loop = asyncio.get_running_loop()
        self._context: RequestContext | None = None  # of the latest request to reach the app
        self._sending: asyncio.TimerHandle | None = None
        self._reading: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = 0  # None while a body comes
        self._body_bytes = 0
        self._target = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._inner.connection_made(self._transport)
        with suppress(OSError, AttributeError):
            option = (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            transport.get_extra_info("socket").setsockopt(*option)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)
        _cancel(self._sending)
        _cancel(self._reading)
        del self._inner, self._parser  # They refer back to this, and would wait for the collector.

    def data_received(self, data: bytes) -> None:
        counted = self._header_bytes
        if counted is not None:
            self._header_bytes = counted + len(data)
        self._await_request()
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):  # uvicorn answers.
            self._parser.feed_data(data)
        self._inner.data_received(data)
        if counted and self._header_bytes and counted > _MOST_HEADER_BYTES:
            self._refuse(431, f"The headers are over the limit of {_MOST_HEADER_BYTES} bytes.")

    def eof_received(self) -> None:
        self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        self._inner.resume_writing()
        _cancel(self._reading)

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_headers_complete(self) -> None:
        self._header_bytes, self._body_bytes = None, 0

    def on_body(self, piece: bytes) -> None:
        self._body_bytes += len(piece)
        if self._body_bytes >= _EARNS_TIME_BYTES:
            _cancel(self._sending)
            self._sending, self._body_bytes = None, 0
            self._await_request()

    def on_message_complete(self) -> None:
        _cancel(self._sending)
        self._sending, self._header_bytes, self._target = None, 0, b""

    def _opened(self, context: RequestContext) -> None:
        self._context = context

    def _await_request(self) -> None:
        seconds = self._admission.settings.limits.send_seconds
        message = f"The request took over {seconds:g} seconds to send (`limits.send_seconds`)."
        self._sending = self._sending or self._loop.call_later(seconds, self._refuse, 408, message)

    def _watch_reader(self, before: int | None) -> None:
        unsent = self._transport.get_write_buffer_size()
        if before is not None and unsent >= before:
            self._transport.abort()
        else:
            seconds = self._admission.settings.limits.read_seconds
            self._reading = self._loop.call_later(seconds, self._watch_reader, unsent)

    def _refuse(self, status: int, message: str) -> None:
        context = self._context
        # A reply under way must not be broken into, and an idle connection is owed none.
        answered = (
            context
            and context.status
            and (self._header_bytes is None or self._admission.is_open(context))
        )
        if not answered and self._header_bytes != 0:
            refusal = RequestError(message, code="limit_exceeded", status=status)
            if context and not context.status:
                context.failure = refusal
            dialect = self._admission.dialect_for(self._target.decode("latin-1").partition("?")[0])
            body = msgspec.json.encode(dialect.error_body(refusal))
            self._transport.write(_HEAD.format(HTTPStatus(status), len(body)).encode() + body)
        self._transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
