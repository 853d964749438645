"""The routes under /v1/batches."""

import asyncio
import time
from collections.abc import Collection
from itertools import islice
from typing import IO, Annotated, Literal

import msgspec
from litestar import Router, get, post
from litestar.datastructures import State
from litestar.params import FromPath
from msgspec import Meta, Struct

from tokenlane.apis.http.body import HttpRequest, convert, invalid, read_json
from tokenlane.apis.http.context import context_of
from tokenlane.apis.openai.batches.lines import Endpoint, raw_lines, read_lines
from tokenlane.apis.openai.common.paging import list_object
from tokenlane.apis.openai.files import Cursor, Lifetime, find_file
from tokenlane.apis.openai.responses.request import Metadata
from tokenlane.apis.openai.responses.writer import usage_object
from tokenlane.apis.openai.store.batch_schema import new_id
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.json_object import Json

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_LONGEST_WINDOW_DAYS = 30
_LINES_TO_FIND_THE_MODEL = 100
_STAGES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


class OutputExpiry(Struct):
    seconds: Lifetime
    anchor: Literal["created_at"] = "created_at"


class BatchBody(Struct):
    input_file_id: str
    endpoint: Endpoint
    completion_window: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,6}[smhd]\Z")] = "24h"
    metadata: Metadata | None = None
    output_expires_after: OutputExpiry | None = None


class BatchQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    after: Cursor | None = None


@post("/", status_code=200, opt={"body": BatchBody})
async def create_batch(request: HttpRequest, state: State) -> Json:
    body, context = convert(await read_json(request), BatchBody), context_of(request)
    window = int(body.completion_window[:-1]) * _UNITS[body.completion_window[-1]]
    if window > _LONGEST_WINDOW_DAYS * _UNITS["d"]:
        raise invalid("completion_window", f"it can be at most {_LONGEST_WINDOW_DAYS}d")
    file = await find_file(body.input_file_id, request, "input_file_id")
    if file["purpose"] != "batch":
        raise invalid("input_file_id", "the file must be uploaded with the purpose `batch`")
    limits, served = context.limits, [model.name for model in context.models]

    def survey() -> tuple[int, str | None]:
        most = limits.body_bytes()
        lines = raw_lines(state.store.files.open(file["id"], file["bytes"]), most)
        total = sum(1 for _ in islice(lines, limits.batch_lines + 1))
        return total, _model(state.store.files.open(file["id"], file["bytes"]), most, body, served)

    total, model = await asyncio.to_thread(survey)
    limits.check("batch_lines", total, "input_file_id")
    if not total:
        raise invalid("input_file_id", "the file has no requests")
    batch: Json = {
        "id": new_id("batch_"),
        "object": "batch",
        **msgspec.to_builtins(body),
        "model": model,
        "status": "validating",
        "created_at": (now := int(time.time())),
        "expires_at": now + window,
        **dict.fromkeys(("errors", "output_file_id", "error_file_id")),
        **dict.fromkeys(f"{stage}_at" for stage in _STAGES),
        "request_counts": {"total": total, "completed": 0, "failed": 0},
        "usage": usage_object(Usage()),
    }
    await state.store.batches.create(batch, context.owner)
    state.batches.wake()
    return batch


def _model(file: IO[bytes], most: int, body: BatchBody, served: Collection[str]) -> str | None:
    """Servers with other models may share the store, and must leave this batch alone."""
    lines = islice(read_lines(file, most, body.endpoint), _LINES_TO_FIND_THE_MODEL)
    named = next((line.model for line in lines if line.model in served), None)
    return named or (next(iter(served)) if len(served) == 1 else None)


@get("/", opt={"query": BatchQuery})
async def list_batches(request: HttpRequest, state: State) -> Json:
    query = convert(dict(request.query_params), BatchQuery, strict=False)
    found = await state.store.batches.page(context_of(request).owner, query.after, query.limit)
    return list_object(found[: query.limit], has_more=len(found) > query.limit)


@get("/{batch_id:str}")
async def retrieve_batch(batch_id: FromPath[str], request: HttpRequest) -> Json:
    return await _find(batch_id, request)


@post("/{batch_id:str}/cancel", status_code=200)
async def cancel_batch(batch_id: FromPath[str], request: HttpRequest, state: State) -> Json:
    await _find(batch_id, request)
    await state.store.batches.cancel(batch_id)
    state.batches.wake()
    batch = await _find(batch_id, request)
    if batch["status"] not in ("cancelling", "cancelled"):
        message = f"The batch can no longer be cancelled: its status is `{batch['status']}`."
        raise RequestError(message, param="batch_id", code="batch_not_cancellable", status=409)
    return batch


async def _find(batch_id: str, request: HttpRequest) -> Json:
    batches = request.app.state.store.batches
    batch: Json | None = await batches.get(batch_id, context_of(request).owner)
    if batch is None:
        message = f"The batch `{batch_id:.80}` was not found."
        raise RequestError(message, param="batch_id", code="batch_not_found", status=404)
    return batch


def batches_router() -> Router:
    return Router(
        "/v1/batches", route_handlers=[create_batch, list_batches, retrieve_batch, cancel_batch]
    )
