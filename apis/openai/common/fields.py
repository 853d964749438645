"""A body's top-level fields, held to the limits under the names that the APIs give them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from tokenlane.apis.http.body import HttpRequest, convert, read_json
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.limits import Limits
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.served_model import ServedModel

_IDS_PER_VALUE = 16
_STOPS = ("stop", "stop_sequences")
_ARRAYS = {
    **{"messages": "messages", "tools": "tools", "functions": "tools"},
    **dict.fromkeys(_STOPS, "stop_strings"),
    **dict.fromkeys(("items", "documents", "label_token_ids"), "batch_inputs"),
}
_NUMBERS = {"n": "n"} | dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), "logprobs")
_FORMATS = {"response_format", "text", "structured_outputs", "structural_tag", "json_schema"} | {
    *("regex", "ebnf", "grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("output_config", "output_format"),
}


async def read_fields(request: HttpRequest, *, conversation: bool = True) -> Json:
    """`conversation` says what an `input` array holds."""
    await give_way()  # A thousand requests may arrive at once.
    context, fields = context_of(request), await read_json(request)
    await context.read(partial(_check_limits, context.limits, conversation=conversation), fields)
    context.add_salt(convert(fields.get("cache_salt", ""), str, "cache_salt"))
    return fields


async def check_copies(request: HttpRequest, fields: Json, model: ServedModel, n: int) -> None:
    """Behind middleware, each choice works on a copy of the request."""
    if n > 1 and model.middleware.steps:
        context = context_of(request)
        if n * await context.read(_count_values, fields) > (most := context.limits.json_values):
            message = (
                f"Counted once for each choice, the body is over the limit of {most} JSON values "
                "(`limits.json_values`)."
            )
            raise RequestError(message, param="n", code="limit_exceeded")


def _count_values(fields: Json) -> int:
    """Token ids count little, as a copy only points to them."""
    count, waiting = 0, list[Any]([fields])
    while waiting:
        members = waiting.pop()
        members = members.values() if isinstance(members, dict) else members
        ids = sum(type(each) is int for each in members) if isinstance(members, list) else 0
        count += len(members) - ids + ids // _IDS_PER_VALUE
        waiting += (each for each in members if isinstance(each, dict | list))
    return count


def _check_limits(limits: Limits, fields: Mapping[str, Any], *, conversation: bool) -> None:
    """A value of the wrong type is left to its reader."""
    for param in fields.keys() & _FORMATS:
        limits.check("schema_size", len(msgspec.json.encode(fields[param])), param)
    for param, limit in (_ARRAYS | ({"input": "messages"} if conversation else {})).items():
        if isinstance(value := fields.get(param), list):
            limits.check(limit, len(value), param)
    for param, limit in _NUMBERS.items():
        if isinstance(value := fields.get(param), int):
            limits.check(limit, value, param)
    for param in _STOPS:
        for each in stop if isinstance(stop := fields.get(param), list) else [stop]:
            limits.check("stop_length", len(each) if isinstance(each, str) else 0, param)
    prompt, n = fields.get("prompt"), fields.get("n", 1)
    sequences = n if isinstance(n, int) else 1
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        limits.check("batch_inputs", sequences := sequences * len(prompt), "prompt")
    for param in ("logit_bias", "stop_token_ids"):
        if isinstance(value := fields.get(param), dict | list):
            limits.check("listed_tokens", len(value) * sequences, param)
