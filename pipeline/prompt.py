"""Text that remembers which of its parts may spell control tokens."""

from operator import attrgetter

from msgspec import Struct

from tokenlane.pipeline.image import ImagePart

_TEXT, _IMAGE = attrgetter("text"), attrgetter("image")


class Span(Struct, frozen=True):
    """A control token spelled in a span that is not trusted is encoded as ordinary characters."""

    text: str
    trusted: bool = False
    image: ImagePart | None = None  # In a message, a span may stand for a picture instead.


class MarkedText(Struct, frozen=True):
    """A control token in it is real only inside a trusted span."""

    spans: tuple[Span, ...]

    @classmethod
    def trusted(cls, text: str) -> "MarkedText":
        return cls((Span(text, trusted=True),))

    def __str__(self) -> str:
        return "".join([span.text for span in self.spans])

    def __bool__(self) -> bool:
        return any(map(_TEXT, self.spans)) or any(map(_IMAGE, self.spans))


def join_texts(separator: str, *texts: str | MarkedText | None) -> str | MarkedText:
    """Joins those that are not empty. A plain string is not trusted."""
    present = [text for text in texts if text]
    if all(isinstance(text, str) for text in present):
        return separator.join(map(str, present))
    spans: list[Span] = []
    for text in present:
        spans += [Span(separator)] if spans else []
        spans += [Span(text)] if isinstance(text, str) else text.spans
    return MarkedText(tuple(spans))
