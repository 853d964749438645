"""Telling that a text is far over a limit of tokens, without encoding all of it."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from tokenlane.pipeline.errors import PromptTooLong
from tokenlane.pipeline.request import InputRequest

_SLICE = 1 << 15  # characters
_CHEAP = 1 << 20  # characters, at most, that are simply encoded whole
_USUAL_MOST, _VERY_MOST = 8, 256  # characters a token


def _is_cheap(characters: int, limit: int) -> bool:
    return characters <= min(_USUAL_MOST * limit + _SLICE, _CHEAP)


def overflowing_part(
    tokenizer: Tokenizer, text: str, limit: int, *, from_end: bool = False
) -> str | None:
    """The start of the text, or its end, if that alone is surely over the limit."""
    if _is_cheap(len(text), limit):
        return None
    tokens = 0
    for end in range(_SLICE, len(text), _SLICE):
        start = len(text) - end if from_end else end - _SLICE
        (encoding,) = tokenizer.encode_batch_fast(
            [text[start : start + _SLICE]], add_special_tokens=False
        )
        # The margin is for the words and markers that the slices cut in two.
        tokens += len(encoding)
        # Some tokenizers make one token, or none, of any amount of junk.
        if tokens > 1.1 * limit + _SLICE / 32 or end > max(_VERY_MOST * limit, _CHEAP):
            return text[-end:] if from_end else text[:end]
    return None


def refuse_oversize(tokenizer: Tokenizer, texts: Sequence[str], request: InputRequest) -> None:
    """`texts` are all part of the request's prompt."""
    limit = request.token_limit
    if not limit or _is_cheap(sum(map(len, texts)), limit):
        return
    if overflowing_part(tokenizer, "".join(texts), limit):
        raise PromptTooLong(request.payload_field, limit)
