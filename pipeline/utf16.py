"""JSON escapes an emoji as a surrogate pair, which PyYAML reads as two halves."""

from tokenlane.pipeline.errors import ConfigError


def whole_characters(text: str, place: str) -> str:
    """With each pair joined. A half that is left could be neither tokenized nor sent."""
    try:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
    except UnicodeDecodeError:
        cause = "it holds half of a surrogate pair, or a byte that is not UTF-8"
        raise ConfigError(f"{place}: {cause}") from None
