"""Files and sounds in a request, which a step must turn into text or pictures."""

import base64
from typing import Literal, NamedTuple

from msgspec import Struct

from tokenlane.pipeline.errors import RequestError

AttachmentKind = Literal["file", "audio"]


class Attachment(Struct, tag="attachment"):
    """A part of a message. Steps of the first stage replace it, so later ones never meet it."""

    kind: AttachmentKind
    url: str  # With a `file_id`, it is empty until that file has been looked up.
    param: str  # its place in the request, for errors
    name: str = ""
    file_id: str = ""


class StoredFile(NamedTuple):
    """An upload, which a part can name by its id."""

    name: str
    data: bytes


def file_not_found(file_id: str, param: str) -> RequestError:
    message = f"The file `{file_id:.80}` was not found."
    return RequestError(message, param=param, code="file_not_found", status=404)


def data_url(data: bytes) -> str:
    return base64_url(base64.b64encode(data).decode())


def base64_url(text: str) -> str:
    """Some clients send bare base64 where others send a data URL."""
    return text if text.lstrip()[:5].lower() == "data:" else f"data:;base64,{text}"
