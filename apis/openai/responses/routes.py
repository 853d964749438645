"""The routes under /v1/responses."""

import asyncio
from functools import partial
from typing import Annotated

from litestar import Router, delete, get, post
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.params import FromPath
from litestar.types import ASGIApp
from msgspec import Meta, Struct

from tokenlane.apis.http.body import HttpRequest, convert, invalid
from tokenlane.apis.http.context import RequestContext, context_of
from tokenlane.apis.http.replies import (
    respond,
    respond_with_json,
    respond_with_result,
    respond_with_stream,
)
from tokenlane.apis.openai.common.fields import read_fields
from tokenlane.apis.openai.common.paging import PageQuery, respond_with_items
from tokenlane.apis.openai.responses.background import StoredEventStream
from tokenlane.apis.openai.responses.compaction import (
    CompactionWriter,
    finish_compaction,
    start_compaction,
)
from tokenlane.apis.openai.responses.conversation import listed
from tokenlane.apis.openai.responses.foreground import ForegroundEncoder
from tokenlane.apis.openai.responses.inputs import Recall, load_inputs
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.request import ResponseBody, read_body
from tokenlane.apis.openai.responses.socket.session import socket_route
from tokenlane.apis.openai.responses.socket.turn import SOCKET_TURN, Turn
from tokenlane.apis.openai.responses.writer import ResponseWriter, WarmUpWriter
from tokenlane.apis.openai.store.store import Store, StoredResponse
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply

_TAKES_A_BODY = {"body": ResponseBody}


class _RetrieveQuery(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**31)] = -1


async def read_job(
    fields: Json, context: RequestContext, state: State, recall: Recall | None = None
) -> ResponseJob:
    body = await context.read(read_body, fields)
    model = context.model(body.model, "generate", body.lora_path)
    inputs = await load_inputs(body, state.store, context, recall)
    job = await asyncio.to_thread(
        ResponseJob, model, body, fields, inputs, state.sealer, context.owner
    )
    context.limits.check("tools", len(job.tools.functions), "tools")
    return job


async def _find(store: Store, response_id: str, request: HttpRequest) -> StoredResponse:
    if (stored := await store.get(response_id, context_of(request).owner)) is None:
        raise _not_found(response_id)
    return stored


def _not_found(response_id: str) -> RequestError:
    message = f"The response `{response_id:.80}` was not found."
    return RequestError(message, param="response_id", code="response_not_found", status=404)


@post("/", status_code=200, opt=_TAKES_A_BODY)
async def create(request: HttpRequest, state: State) -> ASGIApp:
    fields, context = await read_fields(request), context_of(request)
    turn: Turn | None = request.scope["state"].get(SOCKET_TURN)
    job = await read_job(
        turn.read(fields) if turn else fields, context, state, turn.recall if turn else None
    )
    start = partial(start_compaction if job.compacts else ResponseJob.start, job)
    usual = ResponseWriter if job.body.generates else WarmUpWriter
    writer_type = CompactionWriter if job.compacts else usual
    writer = writer_type(job, state.sealer, state.settings.reasoning_events)

    def encoder(reply: Reply) -> ForegroundEncoder:
        return ForegroundEncoder(job, reply, writer, state.store)

    if turn:
        return respond_with_result(start, lambda reply: turn.deliver(job, encoder(reply)))
    if not job.body.background:
        return respond(start, encoder, stream=job.body.stream)
    queued = writer.response
    state.admission.keep_place(context, await state.background.start(job, start, writer))
    if job.body.stream:
        return respond_with_stream(StoredEventStream(state.store, queued, -1, job.owner))
    return respond_with_json(queued)


@get("/")
async def open_socket() -> None:
    """Upgrade to a WebSocket, whose frames are bodies with `"type": "response.create"`."""
    # As when a proxy has dropped the upgrade. On this status, Codex falls back to HTTP at once.
    detail = "This takes a WebSocket upgrade, or a POST"
    raise HTTPException(detail, status_code=426, headers={"upgrade": "websocket"})


@get("/{response_id:str}", opt={"query": _RetrieveQuery})
async def retrieve(response_id: FromPath[str], request: HttpRequest, state: State) -> ASGIApp:
    query = convert(dict(request.query_params), _RetrieveQuery, strict=False)
    response = (await _find(state.store, response_id, request)).response
    if not query.stream:
        return respond_with_json(response)
    if not response["background"]:
        raise invalid(
            "stream", "only a response made with `background: true` can be streamed again"
        )
    return respond_with_stream(
        StoredEventStream(state.store, response, query.starting_after, context_of(request).owner)
    )


@delete("/{response_id:str}", status_code=200)
async def remove(response_id: FromPath[str], request: HttpRequest, state: State) -> Json:
    if not await state.store.delete(response_id, context_of(request).owner):
        raise _not_found(response_id)
    await state.background.end(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@post("/{response_id:str}/cancel", status_code=200)
async def cancel(response_id: FromPath[str], request: HttpRequest, state: State) -> ASGIApp:
    if not (await _find(state.store, response_id, request)).response["background"]:
        raise invalid(
            "response_id", "only a response made with `background: true` can be cancelled"
        )
    await state.store.cancel(response_id)
    await state.background.end(response_id)
    return respond_with_json((await _find(state.store, response_id, request)).response)


@get("/{response_id:str}/input_items", opt={"query": PageQuery})
async def list_input_items(
    response_id: FromPath[str], request: HttpRequest, state: State
) -> ASGIApp:
    query = convert(dict(request.query_params), PageQuery, strict=False)
    stored = await _find(state.store, response_id, request)
    items = await asyncio.to_thread(listed, [node.item for node in stored.inputs])
    items = items if query.order == "asc" else items[::-1]
    places = {item["id"]: index for index, item in enumerate(items)}
    for name, cursor in (("after", query.after), ("before", query.before)):
        if cursor and cursor not in places:
            raise invalid(name, "this response has no such input item")
    rest = items[places[query.after] + 1 if query.after else 0 : places.get(query.before)]
    page = rest[-query.limit :] if query.before and not query.after else rest[: query.limit]
    return respond_with_items(page, has_more=len(rest) > len(page))


@post("/input_tokens", status_code=200, opt=_TAKES_A_BODY)
async def count_input_tokens(request: HttpRequest, state: State) -> Json:
    job = await read_job(await read_fields(request), context_of(request), state)
    await job.model.prepared_by(partial(job.model.truncate, job.request), [job.request])
    return {
        "object": "response.input_tokens",
        "input_tokens": await job.model.prepared_by(job.count_tokens, [job.request]),
    }


@post("/compact", status_code=200, opt=_TAKES_A_BODY)
async def compact(request: HttpRequest, state: State) -> ASGIApp:
    fields = await read_fields(request)
    if "model" not in fields:  # The specification requires it on this route.
        raise RequestError("`model` is required.", param="model")
    job = await read_job(fields, context_of(request), state)
    return respond_with_result(
        lambda: start_compaction(job), lambda reply: finish_compaction(job, reply, state.sealer)
    )


def responses_router() -> Router:
    handlers = [create, retrieve, remove, cancel, list_input_items, count_input_tokens, compact]
    return Router("/v1/responses", route_handlers=[*handlers, open_socket, socket_route()])
