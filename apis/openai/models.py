"""GET /v1/models, with the fields of both OpenAI's and Anthropic's APIs."""

from datetime import UTC, datetime
from typing import Annotated, Any

from litestar import get
from litestar.datastructures import State
from litestar.params import FromPath
from msgspec import Meta, Struct

from tokenlane.apis.http.body import HttpRequest, convert, invalid
from tokenlane.apis.http.context import context_of
from tokenlane.apis.openai.common.paging import list_object
from tokenlane.pipeline.selection import select_model
from tokenlane.pipeline.served_model import ServedModel


class ModelsQuery(Struct):
    """Anthropic's paging. With none of it, all are listed."""

    limit: Annotated[int, Meta(ge=1)] | None = None
    after_id: str | None = None
    before_id: str | None = None


@get("/v1/models", opt={"query": ModelsQuery})
async def list_models(request: HttpRequest, state: State) -> dict[str, Any]:
    given = request.query_params
    query = convert(dict(given), ModelsQuery, strict=False)
    models = context_of(request).models
    names = [model.name for model in models]
    for param in ("after_id", "before_id"):
        if getattr(query, param) not in (None, *names):
            raise invalid(param, "no model has that id")
    start = names.index(query.after_id) + 1 if query.after_id else 0
    models = models[start : names.index(query.before_id) if query.before_id else None]
    stages = given.getall("lifecycle", []) + given.getall("lifecycle[]", [])
    models = models if "active" in stages or not stages else []
    limit = query.limit or len(models)
    page = models[-limit:] if query.before_id else models[:limit]
    cards = [_card(model, state.started) for model in page]
    return list_object(cards, has_more=len(page) < len(models))


@get("/v1/models/{name:path}")
async def retrieve_model(name: FromPath[str], request: HttpRequest, state: State) -> dict[str, Any]:
    models = context_of(request).models
    # Routing tidies slashes, and the name of a model served from a folder may have any.
    by_path = {_segments(model.name): model.name for model in models}
    model = select_model(models, by_path.get(_segments(name), name.lstrip("/")))
    return _card(model, state.started)


def _segments(name: str) -> tuple[str, ...]:
    return tuple(filter(None, name.split("/")))


def _card(model: ServedModel, created: int) -> dict[str, Any]:
    context_length = model.executor.capabilities.context_length
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "tokenlane",
        "max_model_len": context_length,
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "max_input_tokens": context_length,
        "max_tokens": context_length,
    } | ({"parent": model.base} if model.base else {})
