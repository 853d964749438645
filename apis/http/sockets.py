"""An open WebSocket, whose frames are requests of their own.

Each passes admission and runs as a POST to the socket's path, with the handshake's headers.
"""

import asyncio
from contextlib import suppress
from typing import Any

from litestar import WebSocket

from tokenlane.apis.http.admission import SOCKET_ID, AdmissionMiddleware
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.limits import Limits
from tokenlane.apis.http.long_json import json_pieces
from tokenlane.apis.http.own_requests import post
from tokenlane.apis.http.replies import in_chunks
from tokenlane.apis.http.socket_connection import FRAGMENTS
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

_SHARED = ("asgi", "http_version", "server", "client", "root_path", "path", "raw_path")
_NOT_INHERITED = (b"x-request-id", b"content-length", b"content-type", b"content-encoding")


class Socket:
    """Carries JSON. Sending to a client that has left does nothing."""

    def __init__(
        self, connection: WebSocket[Any, Any, Any], admission: AdmissionMiddleware
    ) -> None:
        self._connection, self.admission = connection, admission
        self.context = context_of(connection)
        self._closed = asyncio.Event()
        self._in_order = asyncio.Lock()

    @property
    def limits(self) -> Limits:
        """Those in force now."""
        return self.admission.settings.limits

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    async def receive(self) -> bytes | None:
        """The next frame, or None once it has closed. Only a reader notices a hang-up."""
        await asyncio.sleep(0)  # Thousands of small ones may have come at once.
        message: Any = await self._connection.receive()
        if message["type"] == "websocket.receive":
            return message.get("bytes") or (message.get("text") or "").encode()
        self._closed.set()
        return None

    async def send(self, event: Json) -> None:
        async with self._in_order:
            fragments = [chunk async for chunk in in_chunks(json_pieces(event))]
            await self._send({"type": "websocket.send", FRAGMENTS: fragments})

    async def close(self, code: int, reason: str) -> None:
        async with self._in_order:
            await self._send({"type": "websocket.close", "code": code, "reason": reason})
        self._closed.set()

    async def request(self, body: bytes, state: dict[str, Any]) -> RequestError | None:
        """Returns its failure. The route finds `state` in its scope, and sends its own events."""
        handshake: Any = self._connection.scope
        scope = {name: handshake[name] for name in _SHARED} | {
            "scheme": "https" if handshake["scheme"] == "wss" else "http",
            "headers": [each for each in handshake["headers"] if each[0] not in _NOT_INHERITED],
            "state": state | {SOCKET_ID: self.context.id},
        }
        context, _ = await post(self.admission, scope, body, self._closed)
        return context.failure

    async def _send(self, message: Any) -> None:
        # ASGI's word for a client that has left, and uvloop's while it is leaving.
        with suppress(OSError, RuntimeError):
            if not self.closed:
                await self._connection.send(message)
