"""A connection after its upgrade to a WebSocket, under the limits that it had before."""

import asyncio
from copy import copy
from typing import Any

import msgspec
import uvicorn
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Close, CloseCode, Frame, Opcode

from tokenlane.apis.http.admission import ON_OPEN, AdmissionMiddleware
from tokenlane.apis.http.context import RequestContext
from tokenlane.apis.http.limits import too_large
from tokenlane.apis.http.timers import ReadTimer, SendTimer
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.pacing import give_way

FRAGMENTS = "fragments"  # In a message to send, it may stand for `text`: its UTF-8, in parts.

_MOST_FRAGMENTS = 1 << 16  # of one message. Empty ones would add up under any limit on bytes.
_LAST_SECONDS = 0.5  # for a client to answer the closing of a server that is stopping


class LimitedSocket(WebSocketsSansIOProtocol):
    """uvicorn's protocol, with timers, a word on why it closes, and time to drain."""

    def __init__(self, config: uvicorn.Config, app_state: dict[str, Any], **options: Any) -> None:
        assert isinstance(config.app, AdmissionMiddleware)
        self._admission, settings = config.app, config.app.settings
        own = copy(config)
        own.ws_max_size = settings.limits.body_bytes()
        own.ws_per_message_deflate = False  # It would inflate and deflate on the event loop.
        # Pings keep proxies from closing it. A client that is busy with a tool may not answer.
        own.ws_ping_interval, own.ws_ping_timeout = settings.keep_alive_seconds, None
        super().__init__(own, app_state=app_state | {ON_OPEN: self._opened}, **options)
        self._sending = SendTimer(self._admission, self._refuse)
        self._context: RequestContext | None = None
        self._refused = False
        self._greeting: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._reading = ReadTimer(self._admission, self.transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._sending.close()
        self._reading.stop()
        self._context, self.app_state = None, {}

    def data_received(self, data: bytes) -> None:
        if not self._greeting:  # A thousand handshakes may come at once, and each is slow to parse.
            self.transport.pause_reading()
            self._greeting = self.loop.create_task(self._read_handshake(data))
            return
        if self._refused:
            return
        super().data_received(data)
        if len(self.frames) > _MOST_FRAGMENTS:
            self._refuse(413, f"The message is over the limit of {_MOST_FRAGMENTS} fragments.")
        elif self.frames or self.conn.reader.buffer:
            self._sending.start()
            self._sending.count(len(data))
        else:
            self._sending.stop()

    async def send(self, message: Any) -> None:
        """uvicorn would copy a long text several times over, all in one turn of the loop."""
        if (fragments := message.get(FRAGMENTS)) is None:
            await super().send(message)
            return
        frames: list[bytes] = []
        for number, fragment in enumerate(fragments, 1):
            await give_way()
            opcode = Opcode.CONT if frames else Opcode.TEXT
            frames.append(Frame(opcode, fragment, number == len(fragments)).serialize(mask=False))
        await self.writable.wait()
        if self.disconnected or self.close_sent or self.transport.is_closing():
            raise ConnectionError("the client has left")
        self.transport.writelines(frames)  # All or none, whenever this is cancelled.

    def send_receive_event_to_app(self) -> None:
        self._sending.stop()
        super().send_receive_event_to_app()

    def handle_parser_exception(self) -> None:
        if self.conn.close_sent and self.conn.close_sent.code == CloseCode.MESSAGE_TOO_BIG:
            self._refuse(413, str(too_large("The frame", self.config.ws_max_size, "body_size")))
        else:
            super().handle_parser_exception()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reading.stop()

    def shutdown(self) -> None:
        """The route closes it, once its requests have ended."""
        self.close_timeout = _LAST_SECONDS
        if self.close_sent:
            super().shutdown()

    async def _read_handshake(self, data: bytes) -> None:
        await give_way()
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.data_received(data)

    def _opened(self, context: RequestContext) -> None:
        self._context = context

    def _refuse(self, status: int, message: str) -> None:
        """Nothing after a broken message can be read, so this is the end."""
        context, refusal = (
            self._context,
            RequestError(message, code="limit_exceeded", status=status),
        )
        if (
            self.close_sent
            or self.transport.is_closing()
            or not (context and self.handshake_complete)
        ):
            self.transport.abort()
            return
        context.failure, self._refused, self.frames = refusal, True, []
        code = CloseCode.MESSAGE_TOO_BIG if status == 413 else CloseCode.POLICY_VIOLATION
        event = msgspec.json.encode(context.dialect.socket_error(refusal))
        for frame in (Frame(Opcode.TEXT, event), Frame(Opcode.CLOSE, Close(code, "").serialize())):
            self.transport.write(frame.serialize(mask=False))
        self.transport.write_eof()
        self._sending.stop()
        self.stop_keepalive()
        self.close_sent = self.disconnected = True
        self.queue.put_nowait({"type": "websocket.disconnect", "code": code})
        # Closing at once, with the rest unread, would reset the connection and lose the error.
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.abort)
