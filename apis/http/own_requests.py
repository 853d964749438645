"""Requests that the server makes to itself: a socket's frames, and a batch's lines."""

import asyncio
from collections.abc import Mapping
from typing import Any

from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.http.context import RequestContext


async def post(
    app: AdmissionMiddleware, scope: Mapping[str, Any], body: bytes, hung_up: asyncio.Event
) -> tuple[RequestContext, list[bytes]]:
    """Gives what became of it, and the reply in pieces. `scope` has a path, headers and state."""
    unread, pieces = [{"type": "http.request", "body": body, "more_body": False}], []

    async def receive() -> dict[str, Any]:
        if unread:
            return unread.pop()
        await hung_up.wait()
        return {"type": "http.disconnect"}

    async def send(message: Any) -> None:
        pieces.append(message.get("body", b""))

    await app({**scope, "type": "http", "method": "POST", "query_string": b""}, receive, send)
    return scope["state"]["context"], pieces
