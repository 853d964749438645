"""Text that remembers which of its parts may spell control tokens."""

from msgspec import Struct


class Span(Struct, frozen=True):
    """A control token spelled in a span that is not trusted is encoded as ordinary characters."""

    text: str
    trusted: bool = False


class MarkedText(Struct, frozen=True):
    spans: tuple[Span, ...]

    @classmethod
    def trusted(cls, text: str) -> "MarkedText":
        return cls((Span(text, trusted=True),))

    def __str__(self) -> str:
        return "".join([span.text for span in self.spans])
