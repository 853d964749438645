"""The routes under /v1/responses."""

import asyncio
from typing import Annotated, Any, Literal

from litestar import Router, delete, get, post
from litestar.datastructures import State
from litestar.params import FromPath
from litestar.types import ASGIApp
from msgspec import Meta, Struct

from tokenlane.apis.body import HttpRequest, convert, invalid, read_fields
from tokenlane.apis.call import Call, call_of
from tokenlane.apis.responses.background import Follower
from tokenlane.apis.responses.compaction import finish_compaction, start_compaction
from tokenlane.apis.responses.foreground import Foreground
from tokenlane.apis.responses.request import ResponseBody, read_body
from tokenlane.apis.responses.turn import Turn, load_inputs
from tokenlane.apis.responses.writer import ResponseWriter
from tokenlane.apis.store.store import Store, Stored
from tokenlane.apis.transport import (
    respond,
    respond_with_json,
    respond_with_result,
    respond_with_stream,
)
from tokenlane.pipeline.errors import RequestError

Json = dict[str, Any]

_TAKES_A_TURN = {"body": ResponseBody}


class _RetrieveQuery(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**31)] = -1


class _PageQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None


async def _read_turn(fields: Json, call: Call, state: State) -> Turn:
    body = await call.read(read_body, fields)
    model = call.model(body.model, "generate")
    inputs = await load_inputs(body, state.store, call.owner)
    turn = await asyncio.to_thread(Turn, model, body, fields, inputs, state.sealer, call.owner)
    call.limits.check("tools", len(turn.tools.functions), "tools")
    return turn


async def _find(store: Store, response_id: str, request: HttpRequest) -> Stored:
    if (stored := await store.get(response_id, call_of(request).owner)) is None:
        raise _not_found(response_id)
    return stored


def _not_found(response_id: str) -> RequestError:
    message = f"The response `{response_id:.80}` was not found."
    return RequestError(message, param="response_id", code="response_not_found", status=404)


@post("/", status_code=200, opt=_TAKES_A_TURN)
async def create(request: HttpRequest, state: State) -> ASGIApp:
    turn = await _read_turn(await read_fields(request), call_of(request), state)
    writer = ResponseWriter(turn, state.sealer, state.settings.reasoning_events)
    if not turn.body.background:
        return respond(
            turn.start,
            lambda reply: Foreground(turn, reply, writer, state.store),
            stream=turn.body.stream,
        )
    queued = writer.response
    await state.background.start(turn, writer)
    if turn.body.stream:
        return respond_with_stream(Follower(state.store, queued, -1, turn.owner))
    return respond_with_json(queued)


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
        Follower(state.store, response, query.starting_after, call_of(request).owner)
    )


@delete("/{response_id:str}", status_code=200)
async def remove(response_id: FromPath[str], request: HttpRequest, state: State) -> Json:
    if not await state.store.delete(response_id, call_of(request).owner):
        raise _not_found(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@post("/{response_id:str}/cancel", status_code=200)
async def cancel(response_id: FromPath[str], request: HttpRequest, state: State) -> Json:
    if not (await _find(state.store, response_id, request)).response["background"]:
        raise invalid(
            "response_id", "only a response made with `background: true` can be cancelled"
        )
    await state.store.cancel(response_id)
    return (await _find(state.store, response_id, request)).response


@get("/{response_id:str}/input_items", opt={"query": _PageQuery})
async def list_input_items(response_id: FromPath[str], request: HttpRequest, state: State) -> Json:
    query = convert(dict(request.query_params), _PageQuery, strict=False)
    items = [link.item for link in (await _find(state.store, response_id, request)).inputs]
    items = items if query.order == "asc" else items[::-1]
    places = {item["id"]: index for index, item in enumerate(items)}
    for name, cursor in (("after", query.after), ("before", query.before)):
        if cursor and cursor not in places:
            raise invalid(name, "this response has no such input item")
    rest = items[places[query.after] + 1 if query.after else 0 : places.get(query.before)]
    page = rest[-query.limit :] if query.before and not query.after else rest[: query.limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return {
        "object": "list",
        "data": page,
        "first_id": first,
        "last_id": last,
        "has_more": len(rest) > len(page),
    }


@post("/input_tokens", status_code=200, opt=_TAKES_A_TURN)
async def count_input_tokens(request: HttpRequest, state: State) -> Json:
    turn = await _read_turn(await read_fields(request), call_of(request), state)
    if turn.body.truncation == "auto":
        await asyncio.to_thread(turn.truncate)
    return {
        "object": "response.input_tokens",
        "input_tokens": await asyncio.to_thread(turn.count_tokens),
    }


@post("/compact", status_code=200, opt=_TAKES_A_TURN)
async def compact(request: HttpRequest, state: State) -> ASGIApp:
    fields = await read_fields(request)
    if "model" not in fields:  # The specification requires it on this route.
        raise RequestError("`model` is required.", param="model")
    turn = await _read_turn(fields, call_of(request), state)
    return respond_with_result(
        lambda: start_compaction(turn), lambda reply: finish_compaction(turn, reply, state.sealer)
    )


def responses_router() -> Router:
    handlers = [create, retrieve, remove, cancel, list_input_items, count_input_tokens, compact]
    return Router("/v1/responses", route_handlers=handlers)
