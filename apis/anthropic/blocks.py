"""The content blocks that a user or a tool may send, as the parts of a message."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.pipeline.attachment import Attachment, base64_url
from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import Part, TextPart

Content = str | list[dict[str, Any]]
_Given = Annotated[str, Meta(min_length=1)]


class _Typed(Struct):
    type: str


class _Text(Struct):
    text: str


class _Base64(Struct, tag="base64"):
    """Its `media_type` is not needed: the bytes tell."""

    data: _Given


class _Url(Struct, tag="url"):
    url: _Given


class _Upload(Struct, tag="file"):
    file_id: _Given


class _PlainText(Struct, tag="text"):
    data: str


class _Blocks(Struct, tag="content"):
    content: Content


class _Transformations(Struct):
    oversized_image: Literal["downsize", "error"] | None = None


class _Image(Struct):
    source: _Base64 | _Url | _Upload
    transformations: _Transformations | None = None


class _Citations(Struct):
    enabled: bool | None = None


class _Document(Struct):
    source: _Base64 | _Url | _Upload | _PlainText | _Blocks
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None


class _SearchResult(Struct):
    source: str
    title: str
    content: list[_Text]
    citations: _Citations | None = None


def each_block(content: Content | None, at: str) -> Iterator[tuple[str, Json, str]]:
    """Each with its type and its place. A string is short for one text block."""
    if isinstance(content, str):
        yield "text", {"text": content}, at
        return
    for index, block in enumerate(content or ()):
        yield convert(block, _Typed, place := f"{at}[{index}]").type, block, place


def read_text(block: Json, at: str) -> str:
    return convert(block, _Text, at).text


def read_block(kind: str, block: Json, at: str) -> list[Part]:
    match kind:
        case "text":
            return [TextPart(text)] if (text := read_text(block, at)) else []
        case "image":
            return [_read_image(convert(block, _Image, at), at)]
        case "document":
            return _read_document(convert(block, _Document, at), at)
        case "search_result":
            found = convert(block, _SearchResult, at)
            _refuse_citations(found.citations, at)
            heading = _labelled(Source=found.source, Title=found.title)
            return [*heading, *(TextPart(each.text) for each in found.content)]
        case "browser_state":
            return [as_json({key: block.get(key) for key in ("tabs", "state_changes")})]
        case "container_upload":
            raise unsupported(at, "a `container_upload` needs a container, and none runs here")
    raise misplaced(kind, at)


def misplaced(kind: str, at: str) -> Exception:
    return invalid(f"{at}.type", f"a block of type `{kind:.60}` cannot stand here")


def as_json(value: Any) -> TextPart:
    return TextPart(msgspec.json.format(msgspec.json.encode(value), indent=0).decode())


def _read_image(image: _Image, at: str) -> ImagePart:
    if image.transformations and image.transformations.oversized_image == "error":
        param = f"{at}.transformations.oversized_image"
        raise unsupported(param, "each model scales pictures to its own sizes")
    url, file_id = _locate(image.source)
    return ImagePart(url, at, file_id=file_id)


def _read_document(document: _Document, at: str) -> list[Part]:
    _refuse_citations(document.citations, at)
    parts = _labelled(Document=document.title, Context=document.context)
    if not isinstance(source := document.source, _PlainText | _Blocks):
        url, file_id = _locate(source)
        return [*parts, Attachment("file", url, at, file_id=file_id)]
    parts.append(TextPart("<file>"))  # as `read_files` sets one off
    content = source.data if isinstance(source, _PlainText) else source.content
    for kind, block, place in each_block(content, f"{at}.source.content"):
        if kind not in ("text", "image"):
            raise misplaced(kind, place)
        parts += read_block(kind, block, place)
    return [*parts, TextPart("</file>")]


def _locate(source: _Base64 | _Url | _Upload) -> tuple[str, str]:
    """Its URL, or else the id of an upload."""
    if isinstance(source, _Upload):
        return "", source.file_id
    return base64_url(source.data) if isinstance(source, _Base64) else source.url, ""


def _labelled(**values: str | None) -> list[Part]:
    return [TextPart(f"{label}: {value}") for label, value in values.items() if value]


def _refuse_citations(citations: _Citations | None, at: str) -> None:
    if citations and citations.enabled:
        raise unsupported(f"{at}.citations", "models served here do not mark what they cite")
