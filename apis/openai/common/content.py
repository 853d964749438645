"""The parts of a message's content, as Chat and Responses spell them."""

from typing import Any, Literal

from msgspec import Struct

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.request import TextPart

_IMAGES = ("image_url", "input_image", "image")
_OTHER_MEDIA = ("input_audio", "audio_url", "video_url", "input_video", "file", "input_file")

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
    detail: Detail | None = None


def read_image(value: Any, at: str, detail: Detail | None = None) -> ImagePart:
    given = _ImageUrl(value) if isinstance(value, str) else convert(value, _ImageUrl, at)
    return ImagePart(given.url, at, low_detail=(given.detail or detail) == "low")


def read_parts(values: list[Any], at: str) -> list[TextPart | ImagePart]:
    return [read_part(value, f"{at}[{index}]") for index, value in enumerate(values)]


def read_part(value: Any, at: str) -> TextPart | ImagePart:
    if isinstance(value, str):
        return TextPart(value)
    part = convert(value, _Part, at)
    if part.type in _IMAGES:
        if (source := part.image_url or part.image) is None:
            raise invalid(f"{at}.image_url", "it is missing, and this server keeps no files")
        return read_image(source, at, part.detail)
    if part.type in _OTHER_MEDIA:
        raise unsupported(at, f"this server takes text and images, not `{part.type}` parts")
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise invalid(f"{at}.type", f"there is no part type `{part.type[:40]}`")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise invalid(f"{at}.text", "the part has no text")
    return TextPart(text)
