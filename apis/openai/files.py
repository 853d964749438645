"""The routes under /v1/files."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Literal
from urllib.parse import quote

from litestar import Router, delete, get, post
from litestar.datastructures import State
from litestar.params import FromPath
from litestar.response import Stream
from msgspec import Meta, Struct, field

from tokenlane.apis.http.body import HttpRequest, convert
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.form import read_form
from tokenlane.apis.openai.common.paging import list_object
from tokenlane.apis.openai.store.files import CHUNK_BYTES
from tokenlane.pipeline.attachment import file_not_found
from tokenlane.pipeline.json_object import Json

Cursor = Annotated[str, Meta(pattern=r"^[\w-]{0,64}$")]
Lifetime = Annotated[int, Meta(ge=1, le=30 * 86_400)]  # in seconds


class FileForm(Struct):
    purpose: Literal["batch", "user_data", "vision", "assistants"]
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    seconds: Lifetime | None = field(default=None, name="expires_after[seconds]")


class FileQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    after: Cursor | None = None
    purpose: Cursor | None = None


async def find_file(file_id: str, request: HttpRequest, param: str = "file_id") -> Json:
    file: Json | None = await request.app.state.store.files.get(file_id, context_of(request).owner)
    if file is None:
        raise file_not_found(file_id, param)
    return file


@post("/", status_code=200, opt={"form": FileForm})
async def upload_file(request: HttpRequest, state: State) -> Json:
    async with read_form(request) as form:
        given, owner = convert(form.fields, FileForm, strict=False), context_of(request).owner
        file: Json = await state.store.files.upload(
            form.file, form.size, form.filename or "upload", given.purpose, owner, given.seconds
        )
    return file


@get("/", opt={"query": FileQuery})
async def list_files(request: HttpRequest, state: State) -> Json:
    query = convert(dict(request.query_params), FileQuery, strict=False)
    owner, limit = context_of(request).owner, query.limit
    found = await state.store.files.page(
        owner, query.purpose, query.after, limit, newest_first=query.order == "desc"
    )
    return list_object(found[:limit], has_more=len(found) > limit)


@get("/{file_id:str}")
async def retrieve_file(file_id: FromPath[str], request: HttpRequest) -> Json:
    return await find_file(file_id, request)


@get("/{file_id:str}/content")
async def download_file(file_id: FromPath[str], request: HttpRequest, state: State) -> Stream:
    file = await find_file(file_id, request)

    async def chunks() -> AsyncIterator[bytes]:
        reader = state.store.files.open(file_id, file["bytes"])
        while chunk := await asyncio.to_thread(reader.read, CHUNK_BYTES):
            yield chunk

    headers = {  # An uploaded page must never be shown as one of this server's.
        "content-length": str(file["bytes"]),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file['filename'][-200:], '')}",
        "x-content-type-options": "nosniff",
    }
    return Stream(chunks(), media_type="application/octet-stream", headers=headers)


@delete("/{file_id:str}", status_code=200)
async def delete_file(file_id: FromPath[str], request: HttpRequest, state: State) -> Json:
    if not await state.store.files.delete(file_id, context_of(request).owner):
        raise file_not_found(file_id, "file_id")
    return {"id": file_id, "object": "file", "deleted": True}


def files_router() -> Router:
    handlers = [upload_file, list_files, retrieve_file, download_file, delete_file]
    return Router("/v1/files", route_handlers=handlers)
