"""The routes under /v1/messages."""

import asyncio

from litestar import Router, post
from litestar.datastructures import State
from litestar.types import ASGIApp
from msgspec import Struct

from tokenlane.apis.anthropic.encoder import MessageEncoder
from tokenlane.apis.anthropic.request import (
    CountTokensBody,
    MessagesBody,
    MessagesRequest,
    read_request,
)
from tokenlane.apis.anthropic.writer import BlockWriter
from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.replies import respond, respond_when_done
from tokenlane.apis.openai.common.fields import read_fields
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.served_model import ServedModel

_EAGER_BETA = "fine-grained-tool-streaming"
_BEFORE_FIRST_PING = 0.4  # of `keep_alive_seconds`, half of which may pass before a ping


class MessagesErrorDetail(Struct):
    type: str
    message: str
    details: dict[str, str] = {}


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail
    request_id: str | None


@post("/", status_code=200, opt={"body": MessagesBody, "error": MessagesError})
async def create_message(request: HttpRequest, state: State) -> ASGIApp:
    """Create a message, in Anthropic's API."""
    asked, model = await _read(request, state, MessagesBody)
    body = asked.body
    assert isinstance(body, MessagesBody)
    reports: Json = {}
    if body.diagnostics and body.diagnostics.previous_message_id:
        reports["diagnostics"] = {"cache_miss_reason": {"type": "unavailable"}}
    eager = any(_EAGER_BETA in each for each in request.headers.getall("anthropic-beta", []))
    hidden = body.thinking and body.thinking.display not in (None, "summarized")
    writer = BlockWriter(asked.tools.eager(eager), state.sealer if hidden else None)
    patience = context_of(request).settings.keep_alive_seconds * _BEFORE_FIRST_PING

    async def start() -> Reply:
        if body.context_management:
            reports["context_management"] = {"applied_edits": await _edit_context(asked, model)}
        return await model.generate([asked.input])

    def encoder(reply: Reply) -> MessageEncoder:
        ceiling = body.max_tokens
        return MessageEncoder(model, reply, writer, reports, ceiling=ceiling, patience=patience)

    return respond(start, encoder, stream=body.stream)


@post("/count_tokens", status_code=200, opt={"body": CountTokensBody, "error": MessagesError})
async def count_message_tokens(request: HttpRequest, state: State) -> ASGIApp:
    """Count the prompt that a message would have."""
    asked, model = await _read(request, state, CountTokensBody)

    async def count() -> Json:
        cleared = sum(edit["cleared_input_tokens"] for edit in await _edit_context(asked, model))
        tokens = await model.prepared_by(lambda: model.count_tokens(asked.input), [asked.input])
        original = {"context_management": {"original_input_tokens": tokens + cleared}}
        return {"input_tokens": tokens} | (original if asked.body.context_management else {})

    return respond_when_done(count)


async def _read(
    request: HttpRequest, state: State, wire_type: type[CountTokensBody]
) -> tuple[MessagesRequest, ServedModel]:
    context = context_of(request)
    asked = await context.read(
        lambda fields: read_request(fields, wire_type, context.limits, state.sealer),
        await read_fields(request),
    )
    return asked, context.model(asked.body.model, "generate", asked.body.lora_path)


async def _edit_context(asked: MessagesRequest, model: ServedModel) -> list[Json]:
    if not (edits := asked.body.context_management):
        return []
    return await asyncio.to_thread(edits.apply, asked.input, model, asked.loading_calls)


def messages_router() -> Router:
    return Router("/v1/messages", route_handlers=[create_message, count_message_tokens])
