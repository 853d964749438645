"""The parts of a message's content, as Chat and Responses spell them."""

from typing import Any

from msgspec import Struct

from tokenlane.apis.body import convert, invalid, unsupported
from tokenlane.pipeline.request import TextPart

_MEDIA = (
    "image",
    "image_url",
    "input_image",
    "input_audio",
    "audio_url",
    "video_url",
    "file",
    "input_file",
    "input_video",
)


class _Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def read_part(value: Any, at: str) -> TextPart:
    if isinstance(value, str):
        return TextPart(value)
    part = convert(value, _Part, at)
    if part.type in _MEDIA:
        raise unsupported(at, f"this model takes text, not `{part.type}` parts")
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise invalid(f"{at}.type", f"there is no part type `{part.type[:40]}`")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise invalid(f"{at}.text", "the part has no text")
    return TextPart(text)
