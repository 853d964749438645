"""Turns a prepared request into what an executor takes, or refuses it."""

from collections.abc import Collection
from typing import TypeVar

from msgspec.structs import replace

from tokenlane.pipeline.errors import ContextOverflow, RequestError
from tokenlane.pipeline.executor import Capabilities, EncodingRequest, GenerationRequest
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.share import Share

T = TypeVar("T")


def resolve(
    request: InputRequest, model: ModelInfo, able: Capabilities, prompt_tokens: int
) -> GenerationRequest:
    sampling, defaults = request.sampling, model.sampling_defaults
    if not request.token_ids:
        raise RequestError(
            f"`{request.payload_field}` gives an empty prompt.", param=request.payload_field
        )
    max_tokens = _fit_to_context(request, prompt_tokens, able.context_length)
    check_token_ids(request.token_ids, model, request.payload_field)
    check_token_ids(sampling.stop_token_ids, model, "stop_token_ids")
    check_token_ids(sampling.logit_bias, model, "logit_bias")
    check_token_ids(sampling.label_token_ids, model, "label_token_ids")
    if request.images and not able.images:
        raise RequestError("This model's executor takes no images.", param="messages")
    if sampling.min_tokens > max_tokens:
        raise RequestError(
            f"`min_tokens` is {sampling.min_tokens}, but at most {max_tokens} tokens can be "
            "generated.",
            param="min_tokens",
        )
    if sampling.prompt_logprobs is not None and (request.images or not able.prompt_logprobs):
        raise RequestError("This prompt cannot have logprobs.", param="prompt_logprobs")
    constraint = request.constraint
    if constraint and constraint.essential and not able.grammars:
        message = f"`{constraint.param}` cannot be enforced: this model's executor has no grammars."
        raise RequestError(message, param=constraint.param)
    for name in request.engine_fields:
        if name not in able.engine_fields:
            message = f"`{name}` is not supported: only the `sglang` executor passes it on."
            raise RequestError(message, param=name, code="unsupported_parameter")
    end_token_ids = frozenset() if sampling.ignore_eos else model.end_token_ids
    stop_token_ids = end_token_ids.union(sampling.stop_token_ids)
    if sampling.min_tokens and len(stop_token_ids) >= model.vocab_size:
        raise RequestError(
            "`stop_token_ids` leaves no token that could be generated before `min_tokens`.",
            param="stop_token_ids",
        )
    return GenerationRequest(
        token_ids=tuple(request.token_ids),
        max_tokens=max_tokens,
        min_tokens=sampling.min_tokens,
        stop_token_ids=stop_token_ids,
        temperature=_given(sampling.temperature, defaults.temperature),
        top_p=_given(sampling.top_p, defaults.top_p),
        top_k=min(max(_given(sampling.top_k, defaults.top_k), 0), model.vocab_size),
        min_p=_given(sampling.min_p, defaults.min_p),
        repetition_penalty=_given(sampling.repetition_penalty, defaults.repetition_penalty),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=tuple(sampling.logit_bias.items()),
        seed=sampling.seed,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        label_token_ids=tuple(sampling.label_token_ids),
        images=tuple(request.images),
        cache_salt=request.cache_salt,
        share=_share(request),
        engine_fields=request.engine_fields,
        constraint=constraint if able.grammars else None,
    )


def resolve_encoding(
    request: InputRequest, model: ModelInfo, able: Capabilities, dimensions: int | None
) -> EncodingRequest:
    ids, param = request.token_ids or [], request.payload_field
    images = request.decoded_images(model.takes_images)
    if not (ids or images):
        raise RequestError(f"`{param}` gives no tokens.", param=param)
    if len(ids) > able.context_length:
        cause = f"`{param}` has {len(ids)}. Set `truncate_prompt_tokens` to cut it"
        raise ContextOverflow(able.context_length, cause, param)
    check_token_ids(ids, model, param)
    if dimensions and dimensions > able.embedding_size:
        raise RequestError(
            f"This model has only {able.embedding_size} `dimensions`.", param="dimensions"
        )
    return EncodingRequest(
        token_ids=tuple(ids),
        type_ids=tuple(request.type_ids),
        unpooled_tokens=request.unpooled_tokens,
        image=next(iter(images), None),
        dimensions=dimensions,
        share=_share(request),
    )


def _share(request: InputRequest) -> Share:
    return replace(request.share, priority=request.sampling.priority)


def check_token_ids(token_ids: Collection[int], model: ModelInfo, param: str) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < model.vocab_size:
            raise RequestError(
                f"`{param}` holds the token id {extreme}, but this model's ids run from 0 to "
                f"{model.vocab_size - 1}.",
                param=param,
            )


def _fit_to_context(request: InputRequest, prompt_tokens: int, context_length: int) -> int:
    wanted = request.sampling.max_tokens
    total = prompt_tokens + _given(wanted, 1)
    if total <= context_length:
        room = context_length - prompt_tokens
        return _given(wanted, min(room, request.sampling.token_ceiling or room))
    need = (
        f"the prompt has {prompt_tokens} tokens, which leaves no room for a reply"
        if wanted is None
        else f"the request needs {total}: {prompt_tokens} in the prompt and {wanted} for the "
        "reply (`max_tokens`)"
    )
    raise ContextOverflow(context_length, need, request.payload_field)


def _given(value: T | None, default: T) -> T:
    return default if value is None else value
