"""Reading an upload: a multipart form with one file, which is never all in memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO

from multipart import MultipartError, MultipartSegment, PushMultipartParser

from tokenlane.apis.http.body import HttpRequest, body_chunks, invalid
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.limits import too_large
from tokenlane.pipeline.errors import RequestError

_FILE = "file"
_BYTES_IN_MEMORY = 1 << 20
_FIELD_BYTES = 1 << 20  # of all the other fields together


@dataclass
class Form:
    """A field whose name ends in `[]` is a list, under the name without that."""

    file: IO[bytes]
    filename: str | None = None
    size: int = 0
    fields: dict[str, str | list[str]] = field(default_factory=dict)


@asynccontextmanager
async def read_form(request: HttpRequest) -> AsyncIterator[Form]:
    """It must have a `file`, which is deleted on leaving."""
    kind, options = request.content_type
    if kind != "multipart/form-data" or not options.get("boundary"):
        raise RequestError("The request body must be multipart/form-data, with a `file` field.")
    with SpooledTemporaryFile(_BYTES_IN_MEMORY) as file:
        try:
            await _fill(form := Form(file), request, options["boundary"])
        except MultipartError as error:
            raise RequestError(f"The request body is not a valid form: {error}.") from None
        if form.filename is None:
            raise RequestError(f"`{_FILE}` is required, as an uploaded file.", param=_FILE)
        file.seek(0)
        yield form


async def _fill(form: Form, request: HttpRequest, boundary: str) -> None:
    limits = context_of(request).limits
    most, name, value, field_bytes = limits.file_bytes(), "", bytearray(), 0
    refusal = too_large(f"`{_FILE}`", most, "file_size")
    with PushMultipartParser(boundary, max_segment_count=limits.fields) as parser:
        async for chunk in body_chunks(request, most + 2 * _FIELD_BYTES, refusal):
            for piece in parser.parse(chunk) if chunk else ():
                if isinstance(piece, MultipartSegment):
                    name, value = piece.name or "", bytearray()
                    if name == _FILE and form.filename is not None:
                        raise invalid(_FILE, "there can be only one")
                    form.filename = piece.filename if name == _FILE else form.filename
                elif piece is None:
                    _add_field(form, name, value.decode(errors="replace"))
                elif name == _FILE:
                    form.size += len(piece)
                    if form.size > most:
                        raise refusal
                    await asyncio.to_thread(form.file.write, piece)
                elif (field_bytes := field_bytes + len(piece)) > _FIELD_BYTES:
                    raise invalid(name[:64], "the form's other fields are over 1 MiB together")
                else:
                    value += piece


def _add_field(form: Form, name: str, value: str) -> None:
    if name.endswith("[]"):
        earlier = form.fields.get(name[:-2])
        form.fields[name[:-2]] = [*(earlier if isinstance(earlier, list) else ()), value]
    elif value:
        form.fields[name] = value
