"""POST /v1/embeddings"""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from litestar import post
from litestar.types import ASGIApp
from msgspec import Meta, Struct

from tokenlane.apis.http.body import HttpRequest, convert, extra_fields, invalid
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.long_json import mapped
from tokenlane.apis.http.replies import respond_when_done
from tokenlane.apis.openai.common.content import read_image
from tokenlane.apis.openai.common.fields import read_fields
from tokenlane.apis.openai.common.generation import Priority
from tokenlane.pipeline.request import Embedding, InputRequest, Sampling

Truncation = Annotated[int, Meta(ge=-1)]


class EmbeddingBody(Struct):
    input: str | dict[str, Any] | Annotated[list[Any], Meta(min_length=1)]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate_prompt_tokens: Truncation | None = None
    priority: Priority = 0


class _Item(Struct, forbid_unknown_fields=True):
    text: str | None = None
    image: Any = None


def usage_of(requests: list[InputRequest]) -> dict[str, int]:
    count = sum(len(request.token_ids or ()) for request in requests)
    return {"prompt_tokens": count, "total_tokens": count}


@post("/v1/embeddings", status_code=200, opt={"body": EmbeddingBody})
async def create_embeddings(request: HttpRequest) -> ASGIApp:
    body = convert(fields := await read_fields(request, conversation=False), EmbeddingBody)
    model = context_of(request).model(body.model, "embed")
    given = body.input
    listed = isinstance(given, list) and not isinstance(given[0], int)
    context_of(request).limits.check("batch_inputs", len(given) if listed else 1, "input")
    placed = [(x, f"input[{i}]") for i, x in enumerate(given)] if listed else [(given, "input")]
    truncate = body.truncate_prompt_tokens
    extra = extra_fields(fields, body)

    def read(items: list[tuple[Any, str]]) -> list[InputRequest]:
        return [
            InputRequest(
                payload=_read(item, at, truncate),
                sampling=Sampling(priority=body.priority),
                extra=dict(extra),
            )
            for item, at in items
        ]

    requests = await context_of(request).read(read, placed)

    def entry(numbered: tuple[int, bytes]) -> dict[str, Any]:
        index, vector = numbered
        return {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector).decode()
            if body.encoding_format == "base64"
            else np.frombuffer(vector, np.float32).tolist(),
        }

    async def result() -> dict[str, Any]:
        data = mapped(list(enumerate(await model.encode(requests, body.dimensions))), entry)
        return {"object": "list", "model": model.name, "data": data, "usage": usage_of(requests)}

    return respond_when_done(result)


def _read(given: Any, at: str, truncate: int | None) -> Embedding:
    item = convert(given, str | list[int] | _Item, at)  # type: ignore[arg-type]
    prompt, image = (item.text or "", item.image) if isinstance(item, _Item) else (item, None)
    if not (prompt or image):
        raise invalid(at, "it is empty")
    return Embedding(
        prompt=prompt, image=image and read_image(image, f"{at}.image"), truncate=truncate, param=at
    )
