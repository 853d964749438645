"""The routes under /v1/conversations."""

import asyncio
from functools import partial
from typing import Any, TypeVar

from litestar import Router, delete, get, post
from litestar.datastructures import State
from litestar.params import FromPath
from litestar.types import ASGIApp
from msgspec import Struct

from tokenlane.apis.http.body import HttpRequest, convert, invalid, read_json
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.replies import respond_with_json
from tokenlane.apis.openai.common.paging import PageQuery, respond_with_items
from tokenlane.apis.openai.responses import items
from tokenlane.apis.openai.responses.inputs import check_conversation, missing_conversation
from tokenlane.apis.openai.responses.request import Metadata
from tokenlane.apis.openai.store.chains import Item
from tokenlane.apis.openai.store.conversations import Conversations
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

T = TypeVar("T")

_ONE = "/{conversation_id:str}"
_ITEMS = f"{_ONE}/items"
_ITEM = f"{_ITEMS}/{{item_id:str}}"


class ConversationUpdateBody(Struct):
    metadata: Metadata = {}


class ConversationBody(ConversationUpdateBody):
    items: list[dict[str, Any]] = []


class ConversationItemsBody(Struct):
    items: list[dict[str, Any]]


@post("/", status_code=200, opt={"body": ConversationBody})
async def create_conversation(request: HttpRequest, state: State) -> Json:
    """Create a conversation, with or without items."""
    context, store = context_of(request), _store(state)
    has_body = request.content_length or "transfer-encoding" in request.headers
    body = await _read(request, ConversationBody) if has_body else ConversationBody()
    added = await _read_items(body.items, request, state)
    check = partial(check_conversation, context.limits)
    return await store.create(body.metadata, added, context.owner, check)


@get(_ONE)
async def retrieve_conversation(
    conversation_id: FromPath[str], request: HttpRequest, state: State
) -> Json:
    """A conversation, without its items."""
    return await _find(conversation_id, request, state)


@post(_ONE, status_code=200, opt={"body": ConversationUpdateBody})
async def update_conversation(
    conversation_id: FromPath[str], request: HttpRequest, state: State
) -> Json:
    """Replace a conversation's metadata."""
    body, owner = await _read(request, ConversationUpdateBody), context_of(request).owner
    if updated := await _store(state).set_metadata(conversation_id, body.metadata, owner):
        return updated
    raise missing_conversation(conversation_id)


@delete(_ONE, status_code=200)
async def delete_conversation(
    conversation_id: FromPath[str], request: HttpRequest, state: State
) -> Json:
    """Delete a conversation and its items."""
    if not await _store(state).delete(conversation_id, context_of(request).owner):
        raise missing_conversation(conversation_id)
    return {"id": conversation_id, "object": "conversation.deleted", "deleted": True}


@post(_ITEMS, status_code=200, opt={"body": ConversationItemsBody})
async def create_items(
    conversation_id: FromPath[str], request: HttpRequest, state: State
) -> ASGIApp:
    """Add items to the end of a conversation."""
    context, body = context_of(request), await _read(request, ConversationItemsBody)
    added = await _read_items(body.items, request, state)
    check = partial(check_conversation, context.limits)
    if (kept := await _store(state).add(conversation_id, added, context.owner, check)) is None:
        raise missing_conversation(conversation_id)
    return respond_with_items(kept, has_more=False)


@get(_ITEMS, opt={"query": PageQuery})
async def list_items(conversation_id: FromPath[str], request: HttpRequest, state: State) -> ASGIApp:
    """A page of a conversation's items."""
    query, store = convert(dict(request.query_params), PageQuery, strict=False), _store(state)
    await _find(conversation_id, request, state)

    async def position(name: str, cursor: str | None) -> int | None:
        place = await store.position(conversation_id, cursor) if cursor else None
        if cursor and place is None:
            raise invalid(name, "this conversation has no such item")
        return place

    after, before = await position("after", query.after), await position("before", query.before)
    low, high = (after, before) if query.order == "asc" else (before, after)
    backwards = after is None and before is not None  # Then the page ends at its cursor.
    newest = (query.order == "desc") != backwards
    found = await store.between(conversation_id, low, high, query.limit + 1, newest=newest)
    page = found[: query.limit]
    return respond_with_items(page[::-1] if backwards else page, has_more=len(found) > len(page))


@get(_ITEM)
async def retrieve_item(
    conversation_id: FromPath[str], item_id: FromPath[str], request: HttpRequest, state: State
) -> ASGIApp:
    """One item of a conversation."""
    await _find(conversation_id, request, state)
    if item := await _store(state).item(conversation_id, item_id):
        return respond_with_json(item)
    raise _missing_item(item_id)


@delete(_ITEM, status_code=200)
async def delete_item(
    conversation_id: FromPath[str], item_id: FromPath[str], request: HttpRequest, state: State
) -> Json:
    """Take one item out of a conversation."""
    conversation = await _find(conversation_id, request, state)
    if not await _store(state).delete_item(conversation_id, item_id, context_of(request).owner):
        raise _missing_item(item_id)
    return conversation


def conversations_router() -> Router:
    whole = [create_conversation, retrieve_conversation, update_conversation, delete_conversation]
    parts = [create_items, list_items, retrieve_item, delete_item]
    return Router("/v1/conversations", route_handlers=[*whole, *parts])


def _store(state: State) -> Conversations:
    conversations: Conversations = state.store.conversations
    return conversations


async def _read(request: HttpRequest, wire_type: type[T]) -> T:
    fields = await read_json(request)
    return await context_of(request).read(lambda given: convert(given, wire_type), fields)


async def _read_items(given: list[Json], request: HttpRequest, state: State) -> list[Item]:
    context = context_of(request)
    context.limits.check("messages", len(given), "items")
    read = await asyncio.to_thread(items.read_items, given, "items")
    found = await state.store.find_items(items.ids_to_look_up(read), context.owner)
    return items.resolve_references(read, found, "items")


async def _find(conversation_id: str, request: HttpRequest, state: State) -> Json:
    if found := await _store(state).get(conversation_id, context_of(request).owner):
        return found
    raise missing_conversation(conversation_id)


def _missing_item(item_id: str) -> RequestError:
    message = f"The item `{item_id:.80}` was not found in this conversation."
    return RequestError(message, param="item_id", code="item_not_found", status=404)
