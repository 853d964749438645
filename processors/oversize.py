"""Telling that a text is far over a limit of tokens, without encoding all of it."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from tokenlane.pipeline.errors import PromptTooLong
from tokenlane.pipeline.request import InputRequest

_SLICE = 1 << 15  # characters
_USUAL_MOST = 8  # characters a token. A shorter text is cheap enough to encode whole.


def overflowing_start(tokenizer: Tokenizer, text: str, limit: int) -> str | None:
    """The start of the text, if that alone is surely over the limit."""
    if len(text) <= _USUAL_MOST * limit + _SLICE:
        return None
    tokens = 0
    for end in range(_SLICE, len(text), _SLICE):
        (encoding,) = tokenizer.encode_batch_fast(
            [text[end - _SLICE : end]], add_special_tokens=False
        )
        # The margin is for the words and markers that the slices cut in two.
        if (tokens := tokens + len(encoding)) > 1.1 * limit + _SLICE / 32:
            return text[:end]
    return None


def refuse_oversize(tokenizer: Tokenizer, texts: Sequence[str], request: InputRequest) -> None:
    """`texts` are all part of the request's prompt."""
    limit = request.token_limit
    if not limit or sum(map(len, texts)) <= _USUAL_MOST * limit:
        return
    if overflowing_start(tokenizer, "".join(texts), limit):
        raise PromptTooLong(request.payload_field, limit)
