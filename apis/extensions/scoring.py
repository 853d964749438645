"""POST /v1/score, as SGLang has it, POST /v1/rerank, and POST /v1/classify, as vLLM has it."""

import math
import secrets
from typing import Annotated, Any

import numpy as np
from litestar import post
from litestar.types import ASGIApp
from msgspec import Meta, Struct

from tokenlane.apis.http.body import HttpRequest, convert, extra_fields, invalid
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.long_json import mapped
from tokenlane.apis.http.replies import respond_when_done
from tokenlane.apis.openai.common.fields import read_fields
from tokenlane.apis.openai.common.generation import Priority
from tokenlane.apis.openai.embeddings import Truncation, usage_of
from tokenlane.pipeline.request import Completion, Embedding, InputRequest, OutputOptions, Sampling

_BYTES_PER_ID = 8
_Many = Meta(min_length=1)
_Filled = Annotated[str, Meta(min_length=1)]


class ScoreBody(Struct):
    items: str | Annotated[list[Any], _Many]
    label_token_ids: Annotated[list[int], _Many]
    query: str | list[int] = ""
    apply_softmax: bool = False
    item_first: bool = False
    model: str | None = None
    lora_path: str | None = None
    priority: Priority = 0


class _Document(Struct):
    text: _Filled


class RerankBody(Struct):
    query: _Filled
    documents: Annotated[list[_Filled | _Document], _Many]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0: all
    return_documents: bool = True
    truncate_prompt_tokens: Truncation | None = None
    model: str | None = None
    priority: Priority = 0


class ClassifyBody(Struct):
    input: _Filled | Annotated[list[_Filled], _Many]
    truncate_prompt_tokens: Truncation | None = None
    model: str | None = None
    priority: Priority = 0


def _check_repeats(query: str | list[int], times: int, request: HttpRequest) -> None:
    size = len(query) * (1 if isinstance(query, str) else _BYTES_PER_ID)
    if size * times > context_of(request).limits.body_bytes():
        cause = f"repeated for each of {times} inputs, it is over `limits.body_size`"
        raise invalid("query", cause)


def _read_items(body: ScoreBody) -> list[InputRequest]:
    items: Any = [body.items] if isinstance(body.items, str) else body.items
    query: Any = body.query or type(items[0])()
    if not isinstance(query, str | list):
        raise invalid("items", "each must be a text or a list of token ids")
    items = convert(items, list[str] if isinstance(query, str) else list[list[int]], "items")
    return [
        InputRequest(
            payload=Completion(prompt=item + query if body.item_first else query + item),
            sampling=Sampling(
                max_tokens=1,
                temperature=0,
                ignore_eos=True,
                logprobs=0,
                label_token_ids=body.label_token_ids,
                priority=body.priority,
            ),
            output=OutputOptions(keep_stop=True),
        )
        for item in items
    ]


@post("/v1/score", status_code=200, opt={"body": ScoreBody})
async def score(request: HttpRequest) -> ASGIApp:
    """How likely each label is as the next token after the query and an item."""
    body = convert(await read_fields(request), ScoreBody)
    model = context_of(request).model(body.model, "generate", body.lora_path)
    _check_repeats(body.query, 1 if isinstance(body.items, str) else len(body.items), request)
    requests = await context_of(request).read(_read_items, body)

    def probabilities(logprobs: list[float]) -> list[float]:
        total = float(np.logaddexp.reduce(logprobs)) if body.apply_softmax else 0
        return [math.exp(logprob - total) for logprob in logprobs]

    async def result() -> dict[str, Any]:
        logprobs, usage = await model.score(requests)
        return {
            "object": "scoring",
            "model": model.name,
            "scores": mapped(logprobs, probabilities),
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens),
        }

    return respond_when_done(result)


@post(["/v1/rerank", "/rerank", "/v2/rerank"], status_code=200, opt={"body": RerankBody})
async def rerank(request: HttpRequest) -> ASGIApp:
    body = convert(fields := await read_fields(request), RerankBody)
    model = context_of(request).model(body.model, "rerank")
    _check_repeats(body.query, len(body.documents), request)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    requests = [
        InputRequest(
            payload=Embedding(
                prompt=body.query,
                pair=text,
                truncate=body.truncate_prompt_tokens,
                param=f"documents[{i}]",
            ),
            sampling=Sampling(priority=body.priority),
            extra=extra_fields(fields, body),
        )
        for i, text in enumerate(texts)
    ]

    async def result() -> dict[str, Any]:
        scores = [
            float(np.frombuffer(vector, np.float32)[0]) for vector in await model.encode(requests)
        ]
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"document": {"text": texts[i]}} if body.return_documents else {})
            for i in sorted(range(len(texts)), key=lambda i: -scores[i])[: body.top_n or None]
        ]
        reply_id = f"rerank-{secrets.token_hex(12)}"
        return {
            "id": reply_id,
            "model": model.name,
            "results": mapped(results, dict),
            "usage": usage_of(requests),
        }

    return respond_when_done(result)


@post(["/v1/classify", "/classify"], status_code=200, opt={"body": ClassifyBody})
async def classify(request: HttpRequest) -> ASGIApp:
    body = convert(fields := await read_fields(request, conversation=False), ClassifyBody)
    model = context_of(request).model(body.model, "classify")
    texts = [body.input] if isinstance(body.input, str) else body.input
    context_of(request).limits.check("batch_inputs", len(texts), "input")
    truncate, labels = body.truncate_prompt_tokens, model.info.labels
    requests = [
        InputRequest(
            payload=Embedding(prompt=text, truncate=truncate, param=f"input[{i}]"),
            sampling=Sampling(priority=body.priority),
            extra=extra_fields(fields, body),
        )
        for i, text in enumerate(texts)
    ]

    def entry(numbered: tuple[int, Any]) -> dict[str, Any]:
        index, row = numbered
        label = labels[row.argmax()]
        return {"index": index, "label": label, "probs": row.tolist(), "num_classes": len(row)}

    async def result() -> dict[str, Any]:
        rows = [np.frombuffer(vector, np.float32) for vector in await model.encode(requests)]
        data = mapped(list(enumerate(rows)), entry)
        return {"object": "list", "model": model.name, "data": data, "usage": usage_of(requests)}

    return respond_when_done(result)
