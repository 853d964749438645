"""SGLang, through its native route."""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from tokenlane.engine.remote.adapters.values import (
    data_url,
    ending_with_its_grammar,
    salt,
    sampling_values,
    signed_seed,
)
from tokenlane.engine.remote.client import EngineFault
from tokenlane.engine.remote.executor import RemoteExecutor
from tokenlane.engine.remote.stream_parser import StreamParser
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Token
from tokenlane.pipeline.executor import GenerationRequest
from tokenlane.pipeline.json_object import Json

T = TypeVar("T")

_MOST_REPETITION_PENALTY = 2
_RESERVED_TOKENS = 6  # of its context, when it does not say


class _ServerInfo(Struct):
    max_req_input_len: int


class SglangExecutor(RemoteExecutor):
    """Sends token ids to `/generate`, and grammars as structural tags."""

    engine = "SGLang"
    route = "/generate"
    health_route = "/ready"  # Its /health generates a token.
    takes_adapters = True
    engine_fields = ("session_params", "bootstrap_host", "bootstrap_port", "bootstrap_room")

    async def context_limit(self) -> int | None:
        """It refuses a request for its whole context, which is what no `max_tokens` asks for."""
        if info := await self.client.ask("/server_info", _ServerInfo):
            return info.max_req_input_len
        return (await super().context_limit() or self.model.context_length) - _RESERVED_TOKENS

    def adapt(self, request: GenerationRequest) -> GenerationRequest:
        return ending_with_its_grammar(super().adapt(request), self.model)

    def body(self, request: GenerationRequest, grammar: str | None) -> Json:
        if request.repetition_penalty > _MOST_REPETITION_PENALTY:
            message = f"SGLang takes a `repetition_penalty` of at most {_MOST_REPETITION_PENALTY}."
            raise RequestError(message, param="repetition_penalty")
        if request.min_tokens and grammar:  # Its sampler would get logits that are not numbers.
            raise RequestError(
                "`min_tokens` cannot be honoured beside tools or an output format: SGLang would "
                "have no token left at the end of their grammar.",
                param="min_tokens",
            )
        # Only the engine knows how much of the context images take.
        fills = len(request.token_ids) + request.max_tokens >= self.capabilities.context_length
        sampling = sampling_values(request, self.model) | {
            "max_new_tokens": None if request.images and fills else max(request.max_tokens, 1),
            "min_new_tokens": request.min_tokens,
            "sampling_seed": signed_seed(request),
        }
        body: Json = {"input_ids": request.token_ids, "stream": True, "sampling_params": sampling}
        if request.adapter:
            body["lora_path"] = request.adapter
        if grammar:
            sampling["structural_tag"] = grammar
        if request.logprobs is not None or request.prompt_logprobs is not None:
            body |= {
                "return_logprob": True,
                "top_logprobs_num": max(request.logprobs or 0, request.prompt_logprobs or 0),
                "logprob_start_len": -1 if request.prompt_logprobs is None else 0,
            }
        if request.label_token_ids:
            body["token_ids_logprob"] = list(dict.fromkeys(request.label_token_ids))
        if request.images:
            body["image_data"] = list(map(data_url, request.images))
        return body | salt(request) | request.engine_fields

    def parser(self, request: GenerationRequest) -> StreamParser:
        return _Parser(request)


class _Score(Struct, array_like=True):
    logprob: float | None
    token_id: int


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct):
    finish_reason: _Finish | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    output_token_logprobs: list[_Score] = []
    output_top_logprobs: list[list[_Score] | None] = []
    output_token_ids_logprobs: list[list[_Score] | None] = []
    input_token_logprobs: list[_Score] = []
    input_top_logprobs: list[Raw] = []  # Decoded at once, they would hold the GIL too long.


class _Frame(Struct):
    output_ids: list[int] = []
    meta_info: _Meta | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Frame).decode
_decode_row = msgspec.json.Decoder(list[_Score] | None).decode


class _Parser(StreamParser):
    _seen = 0

    def feed(self, frame: memoryview) -> None:
        found = _decode(frame)
        if (meta := found.meta_info) is None:
            raise EngineFault.read(found.error or "a frame has no `meta_info`")
        finish = meta.finish_reason
        if finish and finish.type not in ("stop", "length"):  # Such a frame repeats an old token.
            raise EngineFault(finish.status_code or 500, finish.message or "it aborted the request")
        self.cached_tokens = meta.cached_tokens
        self.prompt_tokens = meta.prompt_tokens if self.request.images else 0
        if self.request.prompt_logprobs is not None and not self._seen:
            self.prompt_logprobs = self._prompt(meta)
        for place in range(self._seen, meta.completion_tokens):
            token_id = _at(found.output_ids, place, meta)
            wanted = self.request.logprobs is not None
            self.add(self._with_scores(token_id, place, meta) if wanted else Token(token_id))
        self._seen = meta.completion_tokens
        if finish:
            self.end("stop" if finish.type == "stop" else "length")

    def _with_scores(self, token_id: int, place: int, meta: _Meta) -> Token:
        rows = meta.output_token_ids_logprobs or meta.output_top_logprobs
        others = _pairs(_at(rows, place, meta) if rows else None)
        return self.scored(token_id, _at(meta.output_token_logprobs, place, meta).logprob, others)

    def _prompt(self, meta: _Meta) -> tuple[Token, ...]:
        first, *rest = self.request.token_ids
        scores, rows = meta.input_token_logprobs, meta.input_top_logprobs

        def others(at: int) -> list[tuple[int, float | None]]:
            return _pairs(_decode_row(rows[at]) if rows else None)

        return Token(first), *(
            self.scored(i, scores[at].logprob, others(at), of_prompt=True)
            for at, i in enumerate(rest, 1)
        )


def _at(items: list[T], place: int, meta: _Meta) -> T:
    """A server's flag decides whether a frame lists the whole reply or only its new end."""
    is_whole = len(items) >= meta.completion_tokens  # A whole list may even run ahead of the count.
    return items[place if is_whole else place - meta.completion_tokens]


def _pairs(scores: list[_Score] | None) -> list[tuple[int, float | None]]:
    return [(score.token_id, score.logprob) for score in scores or ()]
