"""Sending a reply, whole or as server-sent events, and ending it when the client hangs up.

Litestar's own responses will not do: a whole reply is not cancelled by a hang-up, and a stream
that fails just drops the connection, which clients take for success.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, Protocol

import msgspec
from litestar.types import ASGIApp, Receive, Scope, Send

from tokenlane.apis.call import Call
from tokenlane.apis.errors import as_request_error, error_body
from tokenlane.pipeline.reply import Reply

Start = Callable[[], Awaitable[Reply]]

DONE = b"data: [DONE]\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
)
# JSON allows these raw, but some clients split lines on them.
_LINE_BREAKS = {c.encode(): f"\\u{ord(c):04x}".encode() for c in "\x85\u2028\u2029"}


class Streaming(Protocol):
    def stream(self) -> AsyncGenerator[bytes, None]: ...

    def failure(self, error: dict[str, Any]) -> bytes:
        """The end of a stream that failed with this error body."""


class Encoder(Streaming, Protocol):
    """Writes one reply in one API's terms."""

    async def whole(self) -> Any: ...


def sse(data: Any) -> bytes:
    encoded = _encode(data)
    if not encoded.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            encoded = encoded.replace(raw, escaped)
    return b"data: %b\n\n" % encoded


def respond(start: Start, encoder: Callable[[Reply], Encoder], *, stream: bool) -> ASGIApp:
    if stream:
        return respond_with_events(start, encoder)
    return respond_with_result(start, lambda reply: encoder(reply).whole())


def respond_with_events(start: Start, source: Callable[[Reply], Streaming]) -> ASGIApp:
    return _with_reply(start, lambda reply, send, call: _send_stream(source(reply), send, call))


def respond_with_result(start: Start, result: Callable[[Reply], Awaitable[Any]]) -> ASGIApp:
    async def deliver(reply: Reply, send: Send, call: Call) -> None:
        await _send_json(await result(reply), send)

    return _with_reply(start, deliver)


def respond_with_stream(source: Streaming) -> ASGIApp:
    return _as_app(lambda send, call: _send_stream(source, send, call))


def respond_when_done(result: Callable[[], Awaitable[Any]]) -> ASGIApp:
    async def work(send: Send, call: Call) -> None:
        await _send_json(await result(), send)

    return _as_app(work)


def respond_with_json(value: Any) -> ASGIApp:
    return _as_app(lambda send, call: _send_json(value, send))


def _with_reply(start: Start, deliver: Callable[[Reply, Send, Call], Awaitable[None]]) -> ASGIApp:
    """Nothing is sent until `start` has returned, so that a refusal gets its own status."""

    async def work(send: Send, call: Call) -> None:
        reply = await start()
        try:
            await deliver(reply, send, call)
        finally:
            reply.close()

    return _as_app(work)


def _as_app(work: Callable[[Send, Call], Coroutine[Any, Any, None]]) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        call = scope["state"]["call"]
        await _until_hang_up(work(send, call), receive, call)

    return app


async def _until_hang_up(work: Coroutine[Any, Any, None], receive: Receive, call: Call) -> None:
    working = call.work = asyncio.create_task(work)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        call.hung_up = working.cancel()

    watching = asyncio.create_task(watch())
    try:
        await asyncio.wait([working])
    finally:
        watching.cancel()
        working.cancel()
        call.work = None
    if not working.cancelled():
        working.result()
    elif call.failure and not call.status:
        raise call.failure


async def _send_json(value: Any, send: Send) -> None:
    body = _encode(value)
    length = str(len(body)).encode()
    await _begin(send, [(b"content-type", b"application/json"), (b"content-length", length)])
    await send({"type": "http.response.body", "body": body, "more_body": False})


async def _send_stream(encoder: Streaming, send: Send, call: Call) -> None:
    quiet = True

    async def keep_alive() -> None:
        nonlocal quiet
        while True:
            quiet = True
            await asyncio.sleep(call.settings.keep_alive_seconds / 2)
            if quiet:
                await send({"type": "http.response.body", "body": _KEEP_ALIVE, "more_body": True})

    await _begin(send, _STREAM_HEADERS)
    keeping_alive = asyncio.create_task(keep_alive())
    try:
        async with aclosing(encoder.stream()) as chunks:
            async for chunk in chunks:
                quiet = False
                await call.send({"type": "http.response.body", "body": chunk, "more_body": True})
    except asyncio.CancelledError:
        if not call.failure:  # With one, it is the server that ends the stream.
            raise
    except Exception as error:
        call.failure = as_request_error(error)
    finally:
        keeping_alive.cancel()
    ending = encoder.failure(error_body(call.failure)) if call.failure else b""
    await send({"type": "http.response.body", "body": ending + DONE, "more_body": False})


async def _begin(send: Send, headers: Iterable[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(headers)})
