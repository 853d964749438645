"""The parts of a message's content, as Chat and Responses spell them."""

from typing import Any, Literal

from msgspec import Struct

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.pipeline.attachment import Attachment, base64_url
from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.request import Part, TextPart

_IMAGES = ("image_url", "input_image", "image")
_VIDEOS = ("video_url", "input_video")

Detail = Literal["auto", "low", "high", "original"]


class _ImageUrl(Struct):
    url: str
    detail: Detail | None = None


class _Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None
    image: Any = None
    file_id: str | None = None
    detail: Detail | None = None


class _File(Struct):
    file_id: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


class _Sound(Struct):
    """Its `format` is not needed: the bytes tell."""

    data: str | None = None
    url: str | None = None


def read_image(value: Any, at: str, detail: Detail | None = None) -> ImagePart:
    given = _ImageUrl(value) if isinstance(value, str) else convert(value, _ImageUrl, at)
    return ImagePart(given.url, at, low_detail=(given.detail or detail) == "low")


def read_parts(values: list[Any], at: str) -> list[Part]:
    return [read_part(value, f"{at}[{index}]") for index, value in enumerate(values)]


def read_part(value: Any, at: str) -> Part:
    if isinstance(value, str):
        return TextPart(value)
    part = convert(value, _Part, at)
    if part.type in _IMAGES:
        if source := part.image_url or part.image:
            return read_image(source, at, part.detail)
        if not part.file_id:
            raise invalid(f"{at}.image_url", "it is missing, and so is `file_id`")
        return ImagePart("", at, low_detail=part.detail == "low", file_id=part.file_id)
    if part.type in ("file", "input_file"):
        return _read_file(value, at)
    if part.type in ("input_audio", "audio_url"):
        return _read_sound(value.get(part.type, value), at)
    if part.type in _VIDEOS:
        raise unsupported(at, f"this server takes no `{part.type}` parts")
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise invalid(f"{at}.type", f"there is no part type `{part.type[:40]}`")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise invalid(f"{at}.text", "the part has no text")
    return TextPart(text)


def _read_file(part: dict[str, Any], at: str) -> Attachment:
    """Chat nests its fields under `file`."""
    nested = "file" in part
    file = convert(part["file"] if nested else part, _File, f"{at}.file" if nested else at)
    if sum(map(bool, (file.file_data, file.file_id, file.file_url))) != 1:
        raise invalid(at, "a file needs one of `file_data`, `file_id` and `file_url`")
    url = base64_url(file.file_data) if file.file_data else file.file_url or ""
    return Attachment("file", url, at, file.filename or "", file.file_id or "")


def _read_sound(value: Any, at: str) -> Attachment:
    sound = _Sound(url=value) if isinstance(value, str) else convert(value, _Sound, at)
    if not (url := base64_url(sound.data) if sound.data else sound.url):
        raise invalid(at, "a sound needs `data` or `url`")
    return Attachment("audio", url, at)
