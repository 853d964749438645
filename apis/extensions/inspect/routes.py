"""These show system prompts, so they are on by default only on loopback."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from importlib.resources import files
from typing import Any

import msgspec
from litestar import Response, Router, get, post
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.exceptions import NotFoundException
from litestar.params import FromPath
from litestar.types import ASGIApp

from tokenlane.apis.extensions.inspect.views import history, readable, tagged
from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.inspection import may_inspect
from tokenlane.apis.http.replies import in_chunks, respond_with_events, respond_with_json
from tokenlane.apis.http.sse import sse, sse_pieces
from tokenlane.apis.observability.record import RequestRecord
from tokenlane.apis.openai.chat.request import ChatBody, read_chat
from tokenlane.apis.openai.common.fields import read_fields
from tokenlane.apis.openai.common.generation import GenerationBody
from tokenlane.apis.openai.completions.request import read_completion
from tokenlane.apis.openai.responses.routes import read_job
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Event, Finished
from tokenlane.pipeline.explain import explain
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel

_ASSETS = {"page.html": "text/html", "page.css": "text/css"} | dict.fromkeys(
    ("page.js", "page.panes.js", "page.recent.js"), "text/javascript"
)
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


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


@get("/inspect/requests")
async def recent_requests(request: HttpRequest, state: State) -> Json:
    context = context_of(request)
    kept = context.settings.inspect_requests
    return {"kept": kept, "data": await state.recent.of(context.owner) if kept else []}


@get("/inspect/requests/{key:str}")
async def recent_request(key: FromPath[str], request: HttpRequest, state: State) -> ASGIApp:
    if (found := await state.recent.find(key, context_of(request).owner)) is None:
        raise RequestError("That request is no longer kept.", code="not_found", status=404)
    return respond_with_json(msgspec.Raw(found))


async def _read(request: HttpRequest, state: State) -> tuple[ServedModel, InputRequest]:
    """A body of Chat, Responses or Completions, whichever it looks like."""
    context, fields = context_of(request), await read_fields(request)
    body: GenerationBody
    if "messages" not in fields and fields.keys() & {
        "input",
        "previous_response_id",
        "conversation",
    }:
        job = await read_job(fields, context, state)
        return job.model, job.request
    if "messages" not in fields and "prompt" in fields:
        body, (first, *_) = await context.read(read_completion, fields)
    else:
        body, first = await context.read(read_chat, fields)
    return context.model(body.model, "generate", body.lora_path), first


@post("/explain", status_code=200, opt={"body": ChatBody})
async def explain_request(request: HttpRequest, state: State) -> ASGIApp:
    """What each input processor does to a body of Chat, Responses or Completions."""
    return respond_with_json(await asyncio.to_thread(_explain, *await _read(request, state)))


def _explain(model: ServedModel, request: InputRequest) -> Json:
    request.context_length = model.executor.capabilities.context_length
    model.truncate(request)
    return readable(explain(model, request), model.info)


@post("/inspect/generate", status_code=200, opt={"body": ChatBody})
async def generate(request: HttpRequest, state: State) -> ASGIApp:
    """For the page: each step's raw text, and the events that the output chain made of it."""
    (context := context_of(request)).detailed = True
    model, first = await _read(request, state)
    return respond_with_events(
        lambda: model.generate([first]), lambda reply: _Trace(model, reply, context)
    )


class _Trace:
    """Streams each step's raw text beside its events, and at the end all its generations."""

    def __init__(self, model: ServedModel, reply: Reply, record: RequestRecord) -> None:
        self._spell, self._reply, self._record = model.info.vocabulary.token_bytes, reply, record

    async def stream(self) -> AsyncGenerator[bytes, None]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        async with aclosing(self._reply.events()) as steps:
            async for _, events in steps:
                tokens = self._reply.choices[0].last_tokens
                frame: Json = {"raw": decoder.decode(b"".join(self._spell(x.id) for x in tokens))}
                frame |= {"events": tagged(events)} | await self._ending(events)
                async for chunk in in_chunks(sse_pieces(frame)):
                    yield chunk

    def failure(self, error: Json) -> bytes:
        return sse(error)

    async def _ending(self, events: Sequence[Event]) -> Json:
        if not (events and isinstance(events[-1], Finished)):
            return {}
        return await asyncio.to_thread(history, self._record)


def inspect_router() -> Router:
    handlers = [page, asset, recent_requests, recent_request, explain_request, generate]
    return Router("/", route_handlers=handlers, guards=[_guard])
