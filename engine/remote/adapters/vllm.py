"""vLLM, through its token route."""

from typing import Any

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

# The sizes of its sampler's tables. A request that overfills one kills the engine.
_MOST_BIASES = 1024
_MOST_STOP_IDS = 128


class VllmExecutor(RemoteExecutor):
    """Sends token ids, and grammars as structural tags."""

    engine = "vLLM"
    route = "/inference/v1/generate"
    route_advice = ", started with --enable-scale-out"
    takes_adapters = True
    most_labels = 20  # the default of its --max-logprobs

    def adapt(self, request: GenerationRequest) -> GenerationRequest:
        return ending_with_its_grammar(super().adapt(request), self.model)

    def body(self, request: GenerationRequest, grammar: str | None) -> Json:
        labels = list(dict.fromkeys(request.label_token_ids))
        sampling = sampling_values(request, self.model) | {
            "max_tokens": max(request.max_tokens, 1),
            "min_tokens": request.min_tokens,
            "seed": signed_seed(request),
            "logprobs": len(labels) or request.logprobs,
            "prompt_logprobs": request.prompt_logprobs,
            "detokenize": False,
            "stop_token_ids": self._stop_ids(request),
        }
        if (biases := sum(bias != 0 for _, bias in request.logit_bias)) > _MOST_BIASES:
            message = f"vLLM takes at most {_MOST_BIASES} entries of `logit_bias`, not {biases}."
            raise RequestError(message, param="logit_bias")
        body: Json = {"token_ids": request.token_ids, "sampling_params": sampling}
        if request.prompt_logprobs is None:  # Its streams have no place for them.
            usage = {"include_usage": True, "continuous_usage_stats": bool(request.images)}
            body |= {"stream": True, "stream_options": usage}
        if request.adapter:
            body["model"] = request.adapter
        if labels:
            sampling["logprob_token_ids"] = labels
        if grammar:
            sampling["structured_outputs"] = {"structural_tag": grammar}
            body["reasoning_ended"] = True  # Our grammar covers the reasoning too.
        if request.images:
            urls = map(data_url, request.images)
            body["content_parts"] = [{"type": "image_url", "url": url} for url in urls]
        return body | salt(request)

    def parser(self, request: GenerationRequest) -> StreamParser:
        return _Parser(request)

    def _stop_ids(self, request: GenerationRequest) -> list[int]:
        """If they are too many, only our parser looks for those that are not end tokens."""
        stops, ends = request.stop_token_ids, self.model.end_token_ids
        if (
            len(stops | ends) <= _MOST_STOP_IDS
        ):  # It counts the end tokens even if they are ignored.
            return sorted(stops)
        if request.min_tokens:
            raise RequestError(
                f"With `min_tokens`, vLLM takes at most {_MOST_STOP_IDS} `stop_token_ids`, "
                f"of which this model's end tokens are {len(ends)}.",
                param="stop_token_ids",
            )
        return sorted(stops & ends)


class _Score(Struct):
    logprob: float | None
    rank: int | None = None
    token_id: int = -1  # A prompt's scores have it as their key instead.
    top_logprobs: "list[_Score]" = []


class _Scores(Struct):
    content: list[_Score] | None = None


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _Scores | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Frame(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    prompt_logprobs: list[Raw] | None = None  # Decoded at once, they would hold the GIL too long.
    error: Any = None


_decode = msgspec.json.Decoder(_Frame).decode
_decode_place = msgspec.json.Decoder(dict[int, _Score] | None).decode


class _Parser(StreamParser):
    def feed(self, frame: memoryview) -> None:
        found = _decode(frame)
        if found.error:
            raise EngineFault.read(found.error)
        if usage := found.usage:
            self.prompt_tokens = usage.prompt_tokens if self.request.images else 0
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
        if self.request.prompt_logprobs is not None:
            places = enumerate(self.request.token_ids)
            scores = found.prompt_logprobs or []
            self.prompt_logprobs = tuple(self._prompt_token(i, scores[at]) for at, i in places)
        for choice in found.choices:
            self._read(choice)

    def _read(self, choice: _Choice) -> None:
        for index, token_id in enumerate(choice.token_ids or ()):
            if self.request.logprobs is None:
                self.add(Token(token_id))
                continue
            score = ((choice.logprobs and choice.logprobs.content) or [])[index]
            others = [(other.token_id, other.logprob) for other in score.top_logprobs]
            self.add(self.scored(token_id, score.logprob, others, score.rank))
        match choice.finish_reason:
            case "stop":
                self.end("stop")
            case "length" | "repetition":
                self.end("length")
            case str(reason):
                raise EngineFault(500, f"it ended the request with `{reason}`")

    def _prompt_token(self, token_id: int, place: Raw) -> Token:
        if not (scores := _decode_place(place)):
            return Token(token_id)
        own, others = scores[token_id], [(i, score.logprob) for i, score in scores.items()]
        return self.scored(token_id, own.logprob, others, own.rank, of_prompt=True)
