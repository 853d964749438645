"""GET /v1/models"""

from typing import Any

from litestar import get
from litestar.datastructures import State
from litestar.params import FromPath

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.pipeline.selection import select_model
from tokenlane.pipeline.served_model import ServedModel


@get("/v1/models")
async def list_models(request: HttpRequest, state: State) -> dict[str, Any]:
    models = context_of(request).models
    return {"object": "list", "data": [_card(model, state.started) for model in models]}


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
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "tokenlane",
        "max_model_len": model.executor.capabilities.context_length,
    } | ({"parent": model.base} if model.base else {})
