"""What every request passes, known route or not: its id, its key, the queue, and its record."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Sequence, Sized
from typing import Any

import msgspec
from litestar import Litestar

from tokenlane.apis import logs
from tokenlane.apis.access import HeaderList, Headers, Keys, cors_headers
from tokenlane.apis.call import Call
from tokenlane.apis.errors import error_body
from tokenlane.apis.metrics import Metrics
from tokenlane.apis.settings import ApiSettings
from tokenlane.apis.tracing import Tracing
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.served import ServedModel

logger = logging.getLogger("tokenlane.requests")

_CLIENTS_ID = re.compile(rb"[\w.:/=+-]{1,128}")
_POLLED = ("/health", "/metrics")


class Gate:
    def __init__(
        self,
        app: Litestar,
        models: Sequence[ServedModel],
        settings: ApiSettings,
        metrics: Metrics,
        secret: bytes,
        background: Sized,
    ) -> None:
        self.app, self.settings = app, settings
        self._models, self._metrics, self._background = models, metrics, background
        self._keys = Keys(settings.api_keys, secret)
        self._tracing = Tracing() if settings.tracing else None
        self._open: set[Call] = set()
        self._queued: set[Call] = set()
        self._deadline = 0.0

    def drain(self, seconds: float) -> None:
        """What is still open after that time ends in an error."""
        self._deadline = time.monotonic() + seconds
        asyncio.get_running_loop().call_later(seconds, self._interrupt)

    def seconds_to_drain(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        headers: Headers = dict(scope["headers"])
        given = _CLIENTS_ID.fullmatch(headers.get(b"x-request-id", b""))
        request_id = given[0].decode() if given else f"req_{secrets.token_hex(12)}"
        call = Call(request_id, self._models, self.settings, self._metrics, send)
        scope.setdefault("state", {})["call"] = call
        logs.request_id.set(request_id)
        preflight = scope["method"] == "OPTIONS" and b"access-control-request-method" in headers
        added = cors_headers(self.settings.cors_origins, headers, preflight=preflight)
        added.append((b"x-request-id", request_id.encode()))

        def send_with_headers(message: Any) -> Any:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                message = message | {"headers": [*message["headers"], *added]}
            return send(message)

        self._open.add(call)
        try:
            if preflight and self.settings.cors_origins:  # Browsers send these without the key.
                await _answer(send_with_headers, 204, [], b"")
            elif refusal := self._admit(call, scope, headers):
                call.failure, extra = refusal
                body = msgspec.json.encode(error_body(call.failure))
                extra += [
                    (b"content-type", b"application/json"),
                    (b"content-length", b"%d" % len(body)),
                ]
                await _answer(send_with_headers, call.failure.status, extra, body)
            else:
                await self.app(scope, receive, send_with_headers)
        finally:
            self._open.discard(call)
            self._queued.discard(call)
            self._record(call, scope, headers)

    def _admit(
        self, call: Call, scope: Any, headers: Headers
    ) -> tuple[RequestError, HeaderList] | None:
        method, path = scope["method"], scope["path"]
        if path == "/health":
            return None
        if (owner := self._keys.owner(method, headers)) is None:
            message = "A valid API key is needed, as `Authorization: Bearer KEY`."
            # A browser then asks for a password, which is the key.
            scheme = b'Basic realm="Tokenlane"' if path in ("/", "/inspect") else b"Bearer"
            refusal = RequestError(message, code="invalid_api_key", status=401)
            return refusal, [(b"www-authenticate", scheme)]
        call.owner = owner
        if method == "POST" and not path.endswith("/cancel"):
            if len(self._queued) + len(self._background) >= (most := call.limits.queue):
                message = f"The queue is full, at its limit of {most} requests (`limits.queue`)."
                return RequestError(message, code="queue_full", status=429), [
                    (b"retry-after", b"1")
                ]
            self._queued.add(call)
        return None

    def _interrupt(self) -> None:
        for call in self._open:
            call.interrupt()

    def _record(self, call: Call, scope: Any, headers: Headers) -> None:
        # The template, since a path may hold anything that a client likes.
        route, outcome = scope.get("path_template", "other"), call.outcome
        if route in _POLLED:
            return
        self._metrics.requests.labels(call.model_name, route, outcome, call.status).inc()
        if self._tracing:
            self._tracing.record(call, scope["method"], route, headers)
        if self.settings.log_requests:
            fields = logs.log_fields(
                method=scope["method"],
                route=route,
                status=call.status or None,
                outcome=outcome,
                error=call.failure and call.failure.code,
                seconds=round(time.time() - call.started, 3),
                model=call.model_name or None,
                owner=call.owner[:8] or None,
                prompt_tokens=call.prompt_tokens or None,
                completion_tokens=call.completion_tokens or None,
            )
            logger.info("request", extra=fields)


async def _answer(send: Any, status: int, headers: HeaderList, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
