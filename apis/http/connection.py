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
from tokenlane.apis.http.timers import ReadTimer, SendTimer
from tokenlane.pipeline.errors import RequestError

_MOST_HEADER_BYTES = 256 << 10
_UNSENT_BYTES = 128 << 10  # The kernel would hold megabytes, and hide a client that has stopped.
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
        self._context: RequestContext | None = None  # of the latest request to reach the app
        self._sending = SendTimer(self._admission, self._refuse)
        self._header_bytes: int | None = 0  # None while a body comes
        self._target = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._inner.connection_made(self._transport)
        self._reading = ReadTimer(self._admission, self._transport)
        with suppress(OSError, AttributeError):
            option = (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            transport.get_extra_info("socket").setsockopt(*option)
        self._sending.start()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)
        self._release()

    def data_received(self, data: bytes) -> None:
        counted = self._header_bytes
        if counted is not None:
            self._header_bytes = counted + len(data)
        self._sending.start()
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):  # uvicorn answers.
            self._parser.feed_data(data)
        self._inner.data_received(data)
        if self._transport.get_protocol() is not self:
            self._hand_over()
        elif counted and self._header_bytes and counted > _MOST_HEADER_BYTES:
            self._refuse(431, f"The headers are over the limit of {_MOST_HEADER_BYTES} bytes.")

    def eof_received(self) -> None:
        self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()
        self._reading.start()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
        self._reading.stop()

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_headers_complete(self) -> None:
        self._header_bytes = None

    def on_body(self, piece: bytes) -> None:
        self._sending.count(len(piece))

    def on_message_complete(self) -> None:
        self._sending.stop()
        self._header_bytes, self._target = 0, b""

    def _opened(self, context: RequestContext) -> None:
        self._context = context

    def _hand_over(self) -> None:
        """uvicorn has given the transport to a `LimitedSocket`, so nothing more is heard here."""
        if (earlier := self._inner.cycle) and not earlier.response_complete:
            # Its reply would break into the frames, and it would never learn of a hang-up.
            self._inner.connection_lost(None)
        self._release()

    def _release(self) -> None:
        self._sending.close()
        self._reading.stop()
        del self._inner, self._parser  # They refer back to this, and would wait for the collector.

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
