"""What every connection passes, known route or not: its id, its key, the queue, and its report."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from litestar.types import ASGIApp

from tokenlane.apis.http.auth import ApiKeys, Tenant
from tokenlane.apis.http.collector import FullPasses
from tokenlane.apis.http.context import ReadUpload, RequestContext
from tokenlane.apis.http.cors import cors_headers, may_open_socket
from tokenlane.apis.http.dialect import Dialect, HeaderList, Headers
from tokenlane.apis.http.places import Places
from tokenlane.apis.http.quotas import RATE_HEADERS, TooManyRequests
from tokenlane.apis.http.settings import HttpSettings
from tokenlane.apis.observability import logs
from tokenlane.apis.observability.metrics import Metrics
from tokenlane.apis.observability.reporter import RequestReporter
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.served_model import ServedModel

ON_OPEN = "on_open"  # In a scope's state, a server may put a function to give each context to.
BATCH_LINE = "batch_line"  # There too: the tenant and the batch's id, for a line of a batch.
SOCKET_ID = "socket_id"  # And the request id of its socket, for a frame.

_CLIENTS_ID = re.compile(rb"[\w.:/=+-]{1,128}")
_API = re.compile(r"/*(?:v\d+/+)?([^/]*)")  # The first word of a path names it.
_STARTS = ("http.response.start", "websocket.http.response.start")


class AdmissionMiddleware:
    """The outermost ASGI app. Only what it admits reaches `app`, with a `RequestContext`."""

    def __init__(
        self,
        app: ASGIApp,
        dialect_for: Callable[[str], Dialect],
        models: Sequence[ServedModel],
        settings: HttpSettings,
        metrics: Metrics,
        secret: bytes,
        read_upload: ReadUpload,
    ) -> None:
        """`dialect_for` takes a path."""
        self.app, self.dialect_for = app, dialect_for
        self._metrics, self._secret, self._keys = metrics, secret, ApiKeys([], secret)
        self._read_upload = read_upload
        self._reporter = RequestReporter(settings, metrics)
        self.configure(models, settings)
        self.on_close: Callable[[RequestContext, str], None] = lambda context, route: None
        self.route_of: Callable[[str], str] = lambda path: "other"
        self._open: set[RequestContext] = set()
        self._full_passes = FullPasses(self._open)
        self._queue = Places()
        self._sockets = Places()
        self._deadline = 0.0
        self.drain_begun = asyncio.Event()

    def configure(self, models: Sequence[ServedModel], settings: HttpSettings) -> None:
        """For the requests from now on."""
        self._models, self.settings = models, settings
        self._keys = ApiKeys(settings.api_keys, self._secret, self._keys)
        self._reporter.logs = settings.log_requests

    def is_using(self, models: Sequence[ServedModel]) -> bool:
        return any(context.served is models for context in self._open)

    def drain(self, seconds: float) -> None:
        """What is still open after that time ends in an error."""
        self._deadline = time.monotonic() + seconds
        self.drain_begun.set()
        asyncio.get_running_loop().call_later(seconds, self._interrupt)

    def seconds_to_drain(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    @property
    def draining(self) -> bool:
        return bool(self._deadline)

    @property
    def models(self) -> Sequence[ServedModel]:
        return self._models

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        """By owner. Empty if no key is needed."""
        return self._keys.tenants

    def live_models(self) -> set[str]:
        """The names of those that some client is waiting for."""
        return {context.model_name for context in self._queue}

    def keep_place(self, context: RequestContext, work: "asyncio.Task[None]") -> None:
        """For work that goes on after its request has been answered."""
        self._queue.hold(context, work)
        work.add_done_callback(partial(self._queue.release, context))

    def is_open(self, context: RequestContext) -> bool:
        return context in self._open

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        # A thousand may arrive at once. `/health` passes them, and a batch paces itself.
        if scope.get("method") != "GET" and BATCH_LINE not in scope.get("state", ()):
            await give_way()
        headers: Headers = dict(scope["headers"])
        context, method = self._open_context(scope, headers, send), scope.get("method")
        preflight = method == "OPTIONS" and b"access-control-request-method" in headers
        names = context.dialect.id_headers
        added = cors_headers(
            self.settings.cors_origins, headers, [*names, *RATE_HEADERS], preflight=preflight
        )
        added += [(name, context.id.encode()) for name in names]
        send_with_headers = partial(self._send, scope, send, context, added)
        try:
            if preflight and self.settings.cors_origins:  # Browsers send these without the key.
                await _answer(scope, send_with_headers, 204, [], b"")
            elif refusal := self._admit(context, scope, headers):
                await _refuse(scope, send_with_headers, context, refusal)
            else:
                await self.app(scope, partial(self._receive, receive, context), send_with_headers)
        finally:
            self._open.discard(context)
            self._queue.release(context)
            self._sockets.release(context)
            # The template, since a path may hold anything that a client likes.
            route = scope.get("path_template") or self.route_of(scope["path"])
            self._reporter.report(context, method or "GET", route, headers)
            self.on_close(context, route)
            context.close()
            self._full_passes.consider()

    async def _receive(self, receive: Any, context: RequestContext) -> Any:
        if (message := await receive())["type"] == "http.disconnect":
            self._queue.release(context)  # at once, as at the end of a reply
        return message

    def _send(
        self, scope: Any, send: Any, context: RequestContext, added: HeaderList, message: Any
    ) -> Any:
        if message["type"] in _STARTS:
            context.status = message["status"]
            message = message | {"headers": [*message["headers"], *added, *_advice(context)]}
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            self._queue.release(context)  # The client's next may come before this one has unwound.
        elif message["type"] == "websocket.accept":
            context.status = 101
            message = message | {"headers": [*message.get("headers", ()), *added]}
        elif message["type"] == "websocket.close" and not context.status:
            context.status = 403
            if not context.failure:  # It is Litestar's answer where it has no route.
                missing = RequestError(f"No socket is at {scope['path'][:200]}.", status=404)
                again = partial(self._send, scope, send, context, added)
                return _refuse(scope, again, context, missing)
        return send(message)

    def _open_context(self, scope: Any, headers: Headers, send: Any) -> RequestContext:
        given = _CLIENTS_ID.fullmatch(headers.get(b"x-request-id", b""))
        request_id = given[0].decode() if given else f"req_{secrets.token_hex(12)}"
        logs.request_id.set(request_id)
        dialect, state = self.dialect_for(scope["path"]), scope.setdefault("state", {})
        # A socket must not keep retired models running. Each of its frames gets the current ones.
        models = self._models if scope["type"] == "http" else []
        context = state["context"] = RequestContext(
            request_id, dialect, models, self.settings, self._metrics, send, self._read_upload
        )
        context.socket_id = state.get(SOCKET_ID)
        if on_open := state.pop(ON_OPEN, None):
            on_open(context)
        self._open.add(context)
        return context

    def _admit(self, context: RequestContext, scope: Any, headers: Headers) -> RequestError | None:
        dialect, method, path = context.dialect, scope.get("method"), scope["path"]
        if method and path == "/health":
            return None
        tenant, batch = scope["state"].get(BATCH_LINE) or (None, "")
        if not (tenant := tenant or self._keys.tenant(dialect.offered_keys(method, headers))):
            message = f"A valid API key is needed, as {dialect.key_hint}."
            return RequestError(message, code="invalid_api_key", status=401)
        context.belong_to(tenant, _API.findall(path)[0], batch)
        if not method:
            return self._admit_socket(context, headers)
        if not batch and dialect.counts_against_queue(method, path):
            try:
                self._check_queue(context)
                tenant.quota.take_request()
            except TooManyRequests as refusal:
                return refusal
            self._queue.hold(context)
        return None

    def _check_queue(self, context: RequestContext) -> None:
        most = context.tenant.limits.concurrent_requests
        if most and self._queue.held_by(context.owner) >= most:
            message = f"This API key is at its limit of {most} requests at once"
            raise TooManyRequests(f"{message} (`concurrent_requests`).", "rate_limit_exceeded")
        if not self._queue.has_room(context, most := context.limits.queue):
            message = f"The queue is full, at its limit of {most} requests (`limits.queue`)."
            raise TooManyRequests(message, "queue_full")

    def _admit_socket(self, context: RequestContext, headers: Headers) -> RequestError | None:
        if not may_open_socket(self.settings.cors_origins, headers):
            message = "A page of this origin may not open a socket (`server.cors_origins`)."
            return RequestError(message, code="origin_not_allowed", status=403)
        if not self._sockets.has_room(context, most := context.limits.sockets):
            message = f"The server is at its limit of {most} sockets (`limits.sockets`)."
            return TooManyRequests(message, "queue_full")
        self._sockets.hold(context)
        return None

    def _interrupt(self) -> None:
        for context in self._open.difference(self._sockets):
            context.interrupt()


def _advice(context: RequestContext) -> HeaderList:
    headers = context.tenant.quota.headers()
    if context.status == 401:
        headers.append((b"www-authenticate", context.dialect.challenge))
    elif context.status == 429:
        seconds = context.failure.seconds if isinstance(context.failure, TooManyRequests) else 1
        headers.append((b"retry-after", b"%d" % seconds))
    return headers


async def _refuse(scope: Any, send: Any, context: RequestContext, error: RequestError) -> None:
    context.failure, body = error, msgspec.json.encode(context.dialect.error_body(error))
    about = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await _answer(scope, send, error.status, about, body)


async def _answer(scope: Any, send: Any, status: int, headers: HeaderList, body: bytes) -> None:
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    if scope["type"] == "http" or kind in scope.get("extensions", ()):
        await send({"type": f"{kind}.start", "status": status, "headers": headers})
        await send({"type": f"{kind}.body", "body": body})
    else:
        await send({"type": "websocket.close"})
