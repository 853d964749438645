"""Sending a reply, whole or as server-sent events, and ending it when the client hangs up.

Litestar's own responses will not do: a whole reply is not cancelled by a hang-up, and a stream
that fails just drops the connection, which clients take for success.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, Protocol

from litestar.types import ASGIApp, Receive, Scope, Send

from tokenlane.apis.http.context import RequestContext
from tokenlane.apis.http.errors import as_request_error
from tokenlane.apis.http.long_json import json_pieces
from tokenlane.apis.http.sse import EVENT_END, STREAM_HEADERS
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.reply import Reply

Start = Callable[[], Awaitable[Reply]]

_CHUNK_BYTES = 1 << 20  # A longer reply is sent as it is written, so with no `Content-Length`.


class Streaming(Protocol):
    """Writes one reply as the frames of one API's stream."""

    def stream(self) -> AsyncGenerator[bytes, None]: ...

    def failure(self, error: dict[str, Any]) -> bytes:
        """The end of a stream that failed with this error body."""


class Encoder(Streaming, Protocol):
    """Can also write it whole."""

    async def whole(self) -> Any: ...


def respond(start: Start, encoder: Callable[[Reply], Encoder], *, stream: bool) -> ASGIApp:
    if stream:
        return respond_with_events(start, encoder)
    return respond_with_result(start, lambda reply: encoder(reply).whole())


def respond_with_events(start: Start, source: Callable[[Reply], Streaming]) -> ASGIApp:
    return _with_reply(
        start, lambda reply, send, context: _send_stream(source(reply), send, context)
    )


def respond_with_result(start: Start, result: Callable[[Reply], Awaitable[Any]]) -> ASGIApp:
    async def deliver(reply: Reply, send: Send, context: RequestContext) -> None:
        await _send_json(await result(reply), send, context)

    return _with_reply(start, deliver)


def respond_with_stream(source: Streaming) -> ASGIApp:
    return _as_app(lambda send, context: _send_stream(source, send, context))


def respond_when_done(result: Callable[[], Awaitable[Any]]) -> ASGIApp:
    async def work(send: Send, context: RequestContext) -> None:
        await _send_json(await result(), send, context)

    return _as_app(work)


def respond_with_bytes(result: Callable[[], Awaitable[bytes]], media_type: bytes) -> ASGIApp:
    async def work(send: Send, context: RequestContext) -> None:
        await _send_whole([await result()], media_type, send)

    return _as_app(work)


async def in_chunks(pieces: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Makes the pieces, giving way in between. All chunks but the last are full."""
    chunk = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            chunk += piece[start : start + _CHUNK_BYTES]
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
            await give_way()
    yield bytes(chunk)


def respond_with_json(value: Any) -> ASGIApp:
    return _as_app(lambda send, context: _send_json(value, send, context))


def _with_reply(
    start: Start, deliver: Callable[[Reply, Send, RequestContext], Awaitable[None]]
) -> ASGIApp:
    """Nothing is sent until `start` has returned, so that a refusal gets its own status."""

    async def work(send: Send, context: RequestContext) -> None:
        reply = await start()
        try:
            await deliver(reply, send, context)
        finally:
            reply.close()

    return _as_app(work)


def _as_app(work: Callable[[Send, RequestContext], Coroutine[Any, Any, None]]) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        context = scope["state"]["context"]
        await _until_hang_up(work(send, context), receive, context)

    return app


async def _until_hang_up(
    work: Coroutine[Any, Any, None], receive: Receive, context: RequestContext
) -> None:
    working = context.work = asyncio.create_task(work)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        context.hung_up = working.cancel()

    watching = asyncio.create_task(watch())
    try:
        await asyncio.wait([working])
    finally:
        watching.cancel()
        working.cancel()
        context.work = None
    if not working.cancelled():
        working.result()
    elif context.failure and not context.status:
        raise context.failure


async def _send_json(value: Any, send: Send, context: RequestContext) -> None:
    if isinstance(value, dict):
        context.usage = value.get("usage") or {}
    await _send_whole(json_pieces(value), b"application/json", send)


async def _send_whole(pieces: Iterable[bytes], media_type: bytes, send: Send) -> None:
    headers = [(b"content-type", media_type)]
    async with aclosing(in_chunks(pieces)) as chunks:
        async for body in chunks:
            more = len(body) >= _CHUNK_BYTES
            if headers:
                length = [] if more else [(b"content-length", b"%d" % len(body))]
                await _begin(send, headers + length)
                headers = []
            await send({"type": "http.response.body", "body": body, "more_body": more})


async def _send_stream(encoder: Streaming, send: Send, context: RequestContext) -> None:
    quiet, dialect, chunk = True, context.dialect, EVENT_END

    async def keep_alive() -> None:
        nonlocal quiet
        while True:
            quiet = True
            await asyncio.sleep(context.settings.keep_alive_seconds / 2)
            if quiet and chunk.endswith(EVENT_END):  # A long event comes in several chunks.
                body = dialect.keep_alive
                await send({"type": "http.response.body", "body": body, "more_body": True})

    await _begin(send, STREAM_HEADERS)
    keeping_alive = asyncio.create_task(keep_alive())
    try:
        async with aclosing(encoder.stream()) as chunks:
            async for written in chunks:
                quiet, chunk = False, written or chunk
                await context.send(
                    {"type": "http.response.body", "body": written, "more_body": True}
                )
    except asyncio.CancelledError:
        if not context.failure:  # With one, it is the server that ends the stream.
            raise
    except Exception as error:
        context.failure = as_request_error(error)
    finally:
        keeping_alive.cancel()
    ending = encoder.failure(dialect.error_body(context.failure)) if context.failure else b""
    if ending and not chunk.endswith(EVENT_END):
        ending = EVENT_END + ending
    await send(
        {"type": "http.response.body", "body": ending + dialect.stream_end, "more_body": False}
    )


async def _begin(send: Send, headers: Iterable[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(headers)})
