"""llama.cpp's server, through its native route."""

import asyncio
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from tokenlane.engine.remote.adapters.lost_ids import IdRecovery
from tokenlane.engine.remote.client import EngineFault
from tokenlane.engine.remote.executor import RemoteExecutor
from tokenlane.engine.remote.stream_parser import StreamParser
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Token
from tokenlane.pipeline.executor import GenerationRequest
from tokenlane.pipeline.json_object import Json

_RANDOM_SEED = 2**32 - 1


class _Settings(Struct):
    n_ctx: int


class _Properties(Struct):
    default_generation_settings: _Settings


class LlamaCppExecutor(RemoteExecutor):
    """Sends token ids to `/completion`, and grammars as GBNF."""

    engine = "llama.cpp"
    route = "/completion"
    notation = "gbnf"
    # It takes images only beside text, in which a client could spell control tokens.
    takes_images = False
    scores_prompts = False

    async def start(self) -> None:
        self._recovery = await asyncio.to_thread(IdRecovery, self.model)
        await super().start()

    def tokenize_body(self, text: str) -> Json:
        return {"content": text, "add_special": False, "parse_special": True}

    async def context_limit(self) -> int | None:
        query = f"?{urlencode({'model': self.card.id})}" if self.card.id else ""  # for its router
        properties = await self.client.ask(f"/props{query}", _Properties)
        return properties.default_generation_settings.n_ctx if properties else None

    def body(self, request: GenerationRequest, grammar: str | None) -> Json:
        ignore_eos = not self.model.end_token_ids <= request.stop_token_ids
        for param, asked, lack in (
            ("min_tokens", request.min_tokens, "has no such setting"),
            ("label_token_ids", request.label_token_ids, "scores only its likeliest tokens"),
            ("ignore_eos", ignore_eos and grammar, "could then never leave a finished grammar"),
        ):
            if asked:
                raise RequestError(f"`{param}` cannot be honoured: llama.cpp {lack}.", param=param)
        penalizes = (
            request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty
        )
        return {
            "prompt": request.token_ids,
            "stream": True,
            "return_tokens": True,
            "return_progress": True,  # It tells of cached tokens before the reply, not after it.
            "response_fields": ["stop", "stop_type", "tokens_predicted"],
            "n_predict": max(request.max_tokens, 1),
            # In our order, and with none of the others that its command line may have turned on.
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": request.temperature,
            "top_k": request.top_k if request.temperature else 1,
            "top_p": request.top_p,
            "min_p": request.min_p,
            "repeat_penalty": request.repetition_penalty,
            "repeat_last_n": self.capabilities.context_length if penalizes else 0,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "logit_bias": request.logit_bias,
            "seed": _RANDOM_SEED if request.seed is None else request.seed % _RANDOM_SEED,
            "ignore_eos": ignore_eos,
            "n_probs": 0 if request.logprobs is None else max(request.logprobs, 1),
            "post_sampling_probs": False,
            "cache_prompt": not request.cache_salt,  # Its cache cannot be partitioned.
            **({"grammar": grammar} if grammar else {}),
        }

    def parser(self, request: GenerationRequest) -> StreamParser:
        return _Parser(request, self._recovery)


class _Score(Struct):
    id: int
    logprob: float | None
    top_logprobs: "list[_Score]" = []


class _Progress(Struct):
    cache: int = 0


class _Frame(Struct):
    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    completion_probabilities: list[_Score] = []
    prompt_progress: _Progress | None = None
    stop: bool = False
    stop_type: str = ""
    error: Any = None


_decode = msgspec.json.Decoder(_Frame).decode


class _Parser(StreamParser):
    def __init__(self, request: GenerationRequest, recovery: IdRecovery) -> None:
        super().__init__(request)
        self._recovery, self._seen = recovery, 0

    def feed(self, frame: memoryview) -> None:
        found = _decode(frame)
        if found.error:
            raise EngineFault.read(found.error)
        if found.prompt_progress:  # Its count of tokens may be the previous request's.
            self.cached_tokens = found.prompt_progress.cache
            return
        if (lost := found.tokens_predicted - self._seen - len(found.tokens)) > 0:
            for token_id in self._recovery.recover(lost, found.content, found.tokens):
                self.add(Token(token_id))
        self._seen = max(self._seen, found.tokens_predicted)
        for index, token_id in enumerate(found.tokens):
            if self.request.logprobs is None:
                self.add(Token(token_id))
                continue
            score = found.completion_probabilities[index]
            others = [(other.id, other.logprob) for other in score.top_logprobs]
            self.add(self.scored(token_id, score.logprob, others))
        if found.stop:
            self.end("length" if found.stop_type == "limit" else "stop")
