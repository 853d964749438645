"""Where the inspector is off, no other route may give away what an operator put in a prompt."""

import asyncio
from collections.abc import Sequence

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.inspection import may_inspect
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.served_model import ServedModel


def hides_chats(request: HttpRequest, model: ServedModel, *, generating: bool) -> bool:
    """Middleware can add to a prompt too, but runs only to generate."""
    private = "chat" in model.private_chains or (generating and bool(model.middleware.steps))
    return private and not may_inspect(request)


async def hides_raw_prompt(
    request: HttpRequest, model: ServedModel, given: str | list[int], text: str, ids: Sequence[int]
) -> bool:
    """`text` and `ids` are what would be shown. There is nothing to hide in what a client sent."""
    if may_inspect(request) or not (model.private_chains - {"chat"} or model.middleware.steps):
        return False
    return not await asyncio.to_thread(_is_part_of, given, text, ids, model.info)


def _is_part_of(given: str | list[int], text: str, ids: Sequence[int], model: ModelInfo) -> bool:
    """Special tokens aside, which the tokenizer adds."""
    if isinstance(given, list):
        return not text and _spelled(ids, model) in _spelled(given, model)
    if not ids:
        return text in given
    (plain,) = model.tokenizer.encode_batch_fast([given], add_special_tokens=False)
    return text in given and _spelled(ids, model) in _spelled(plain.ids, model)


def _spelled(ids: Sequence[int], model: ModelInfo) -> str:
    """So that `in` finds a run of them."""
    special = model.vocabulary.special_ids
    return "".join(f"<{each}>" for each in ids if each not in special)


def hidden_prompt(param: str) -> RequestError:
    message = f"`{param}` would show what this server adds to a prompt (see `server.inspect`)."
    return RequestError(message, param=param, code="prompt_is_private", status=403)
