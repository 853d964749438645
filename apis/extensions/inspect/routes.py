"""These show system prompts, so they are on by default only on loopback."""

import asyncio
import codecs
import ipaddress
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from copy import deepcopy
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

import msgspec
from litestar import Response, Router, get, post
from litestar.connection import ASGIConnection
from litestar.exceptions import NotFoundException
from litestar.params import FromPath
from litestar.types import ASGIApp

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.replies import respond_with_events
from tokenlane.apis.http.sse import sse
from tokenlane.apis.openai.chat.request import ChatBody, read_chat
from tokenlane.apis.openai.common.fields import read_fields
from tokenlane.pipeline.explain import explain
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel

_ASSETS = {"page.html": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def may_inspect(connection: ASGIConnection[Any, Any, Any, Any]) -> bool:
    setting = connection.app.state.settings.inspect
    if setting == "auto":  # Another name means a proxy, or a foreign page whose DNS points here.
        with suppress(ValueError):
            setting = is_loopback(urlsplit(f"//{connection.headers.get('host')}").hostname)
        setting = setting is True and "x-forwarded-for" not in connection.headers
    return bool(setting)


def _guard(connection: ASGIConnection[Any, Any, Any, Any], _: Any) -> None:
    if not may_inspect(connection):
        raise NotFoundException("Not Found (see `server.inspect`)")


def _asset(name: str) -> Response[bytes]:
    if name not in _ASSETS:
        raise NotFoundException
    return Response(
        files(__package__).joinpath(name).read_bytes(), media_type=_ASSETS[name], headers=_POLICY
    )


@get("/inspect")
async def page() -> Response[bytes]:
    return _asset("page.html")


@get("/inspect/{name:str}")
async def asset(name: FromPath[str]) -> Response[bytes]:
    return _asset(name)


@post("/explain", status_code=200, opt={"body": ChatBody})
async def explain_request(request: HttpRequest) -> dict[str, Any]:
    body, chat = await context_of(request).read(read_chat, await read_fields(request))
    return await asyncio.to_thread(
        _explain, context_of(request).model(body.model, "generate", body.lora_path), chat
    )


def _explain(model: ServedModel, request: InputRequest) -> dict[str, Any]:
    request.context_length = model.executor.capabilities.context_length
    report, vocabulary = explain(model, deepcopy(request)), model.info.vocabulary
    control = {*vocabulary.special_ids, *model.info.marker_tokens.values()}
    texts = vocabulary.pieces(ids := report["token_ids"])
    tokens = [
        {"id": i, "text": text, "control": i in control} for i, text in zip(ids, texts, strict=True)
    ]
    return report | {"tokens": tokens}


@post("/inspect/generate", status_code=200, opt={"body": ChatBody})
async def generate(request: HttpRequest) -> ASGIApp:
    """For the page: each step's raw text, and the events that the output chain made of it."""
    body, chat = await context_of(request).read(read_chat, await read_fields(request))
    model = context_of(request).model(body.model, "generate", body.lora_path)
    return respond_with_events(lambda: model.generate([chat]), lambda reply: _Trace(model, reply))


class _Trace:
    """Streams each step's raw text beside the events that the output chain made of it."""

    def __init__(self, model: ServedModel, reply: Reply) -> None:
        self._spell, self._reply = model.info.vocabulary.token_bytes, reply

    async def stream(self) -> AsyncGenerator[bytes, None]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        async with aclosing(self._reply.events()) as steps:
            async for _, events in steps:
                raw = b"".join(
                    self._spell(token.id) for token in self._reply.choices[0].last_tokens
                )
                shown = [
                    {"type": type(event).__name__, **msgspec.to_builtins(event)} for event in events
                ]
                yield sse({"raw": decoder.decode(raw), "events": shown})

    def failure(self, error: dict[str, Any]) -> bytes:
        return sse(error)


def inspect_router() -> Router:
    return Router("/", route_handlers=[page, asset, explain_request, generate], guards=[_guard])
