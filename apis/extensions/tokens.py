"""POST /tokenize and /detokenize, in vLLM's shapes."""

import asyncio
from typing import Any

from litestar import post
from msgspec import Struct

from tokenlane.apis.http.body import HttpRequest, convert, invalid
from tokenlane.apis.http.context import context_of
from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.apis.openai.common.fields import read_fields
from tokenlane.apis.openai.common.privacy import hidden_prompt, hides_chats, hides_raw_prompt
from tokenlane.pipeline.request import Completion, Embedding, InputRequest
from tokenlane.pipeline.resolve import check_token_ids


class TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Struct):
    tokens: list[int]
    model: str | None = None
    skip_special_tokens: bool = False


@post("/tokenize", status_code=200, opt={"body": TokenizeBody})
async def tokenize(request: HttpRequest) -> dict[str, Any]:
    """Runs the input chain, so the ids are those that generation would get."""
    fields = await read_fields(request)
    body = convert(fields, TokenizeBody)
    if (body.prompt is None) != ("messages" in fields):
        raise invalid("prompt", "give either `prompt` or `messages`")
    model = context_of(request).model(body.model, "generate" if body.prompt is None else None)
    if body.prompt is None:
        _, prepared = await context_of(request).read(read_chat, fields)
    elif model.info.task != "generate":
        prepared = InputRequest(payload=Embedding(prompt=body.prompt))
    else:
        completion = Completion(prompt=body.prompt, add_special_tokens=body.add_special_tokens)
        prepared = InputRequest(payload=completion)
    count = await model.prepared_by(lambda: model.count_tokens(prepared), [prepared])
    ids = prepared.token_ids or []
    limit = model.executor.capabilities.context_length
    result: dict[str, Any] = {"count": count, "max_model_len": limit}
    if (
        hides_chats(request, model, generating=False)
        if body.prompt is None
        else await hides_raw_prompt(request, model, body.prompt, "", ids)
    ):
        if body.return_token_strs:
            raise hidden_prompt("return_token_strs")
        return result
    result["tokens"] = ids
    if body.return_token_strs:
        spell = model.info.tokenizer.id_to_token  # `map` would hold the GIL throughout.
        result["token_strs"] = await asyncio.to_thread(lambda: [spell(each) for each in ids])
    return result


@post("/detokenize", status_code=200, opt={"body": DetokenizeBody})
async def detokenize(request: HttpRequest) -> dict[str, str]:
    body = convert(await read_fields(request), DetokenizeBody)
    info = context_of(request).model(body.model).info
    check_token_ids(body.tokens, info, "tokens")
    text = await asyncio.to_thread(
        info.vocabulary.decode, body.tokens, skip_special_tokens=body.skip_special_tokens
    )
    return {"prompt": text, "text": text}  # vLLM's key, and SGLang's
