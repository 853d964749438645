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

from tokenlane.apis.errors import as_request_error, error_body
from tokenlane.pipeline.reply import Reply

Start = Callable[[], Awaitable[Reply]]

DONE = b"data: [DONE]\n\n"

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
    return _with_reply(start, lambda reply, send: _send_stream(source(reply), send))


def respond_with_result(start: Start, result: Callable[[Reply], Awaitable[Any]]) -> ASGIApp:
    async def deliver(reply: Reply, send: Send) -> None:
        await _send_json(await result(reply), send)

    return _with_reply(start, deliver)


def respond_with_stream(source: Streaming) -> ASGIApp:
    return _as_app(lambda send: _send_stream(source, send))


def respond_when_done(result: Callable[[], Awaitable[Any]]) -> ASGIApp:
    async def work(send: Send) -> None:
        await _send_json(await result(), send)

    return _as_app(work)


def respond_with_json(value: Any) -> ASGIApp:
    return _as_app(lambda send: _send_json(value, send))


def _with_reply(start: Start, deliver: Callable[[Reply, Send], Awaitable[None]]) -> ASGIApp:
    """Nothing is sent until `start` has returned, so that a refusal gets its own status."""

    async def work(send: Send) -> None:
        reply = await start()
        try:
            await deliver(reply, send)
        finally:
            reply.close()

    return _as_app(work)


def _as_app(work: Callable[[Send], Coroutine[Any, Any, None]]) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await _until_hang_up(work(send), receive)

    return app


async def _until_hang_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    working = asyncio.create_task(work)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    watching = asyncio.create_task(watch())
    try:
        await asyncio.wait([working])
    finally:
        watching.cancel()
        working.cancel()
    if not working.cancelled():
        working.result()


async def _send_json(value: Any, send: Send) -> None:
    body = _encode(value)
    length = str(len(body)).encode()
    await _begin(send, [(b"content-type", b"application/json"), (b"content-length", length)])
    await send({"type": "http.response.body", "body": body, "more_body": False})


async def _send_stream(encoder: Streaming, send: Send) -> None:
    await _begin(send, _STREAM_HEADERS)
    ending = DONE
    try:
        async with aclosing(encoder.stream()) as chunks:
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except Exception as error:
        ending = encoder.failure(error_body(as_request_error(error))) + DONE
    await send({"type": "http.response.body", "body": ending, "more_body": False})


async def _begin(send: Send, headers: Iterable[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(headers)})
