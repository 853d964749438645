"""The request fields that Chat and Completions share."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenlane.apis.http.body import invalid, unsupported
from tokenlane.apis.openai.common.engine_fields import EngineFields
from tokenlane.apis.openai.common.output_format import read_output_format
from tokenlane.pipeline.request import OutputOptions, Sampling

Count = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
Priority = Annotated[int, Meta(ge=-(2**53), le=2**53)]
ThinkingBudget = Annotated[int, Meta(ge=0, lt=2**31)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SAMPLERS = ("use_beam_search", "bad_words", "allowed_token_ids", "stop_regex")

# Fields that other servers honour. Ignoring one would change the result without a word.
UNSUPPORTED = {
    "lora_request": "name an adapter in `model` or `lora_path`",
    "kv_transfer_params": "no executor passes it on",
    "moderation": "there is no moderation model; an operator can add the `guard` middleware",
    **dict.fromkeys(_SAMPLERS, "the sampler has no such setting"),
    **dict.fromkeys(("logits_processors", "custom_logit_processor"), "requests cannot bring code"),
    **dict.fromkeys(
        ("return_hidden_states", "return_token_ids", "return_tokens_as_token_ids"),
        "replies cannot carry it",
    ),
    "prompt_embeds": "prompts must be text or token ids",
    "truncate_prompt_tokens": "prompts are never cut",
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(EngineFields, kw_only=True):
    """The fields for sampling and stopping, under OpenAI's, vLLM's and SGLang's names."""

    model: str | None = None
    lora_path: str | None = None
    rid: str | list[str] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    best_of: int | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    priority: Priority = 0
    cache_salt: str = ""
    ignore_eos: bool = False
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    no_stop_trim: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Alternatives | None = None
    thinking_token_budget: ThinkingBudget | None = None
    max_thinking_tokens: ThinkingBudget | None = None

    def reply_id(self, prefix: str) -> str:
        given = next(iter(self.rid), None) if isinstance(self.rid, list) else self.rid
        return given or f"{prefix}-{secrets.token_hex(12)}"

    def sampling(self, *, logprobs: int | None, allow_no_tokens: bool = False) -> Sampling:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if getattr(self, limit) == 0 and not allow_no_tokens:
            raise invalid(limit, "it must be at least 1")
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "ask for `n` choices with logprobs and pick among them")
        if self.stream and self.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "a stream has no place for them")
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            seed=self.seed,
            priority=self.priority,
            max_tokens=getattr(self, limit),
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            logprobs=logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )

    def output(
        self, fields: dict[str, Any], response_format: tuple[str, Any] | None = None
    ) -> OutputOptions:
        """`response_format` is that field's name and value, in an API that has it elsewhere."""
        budget = self.thinking_token_budget
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return OutputOptions(
            stop=[stop for stop in stops if stop],
            keep_stop=self.no_stop_trim or self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            format=read_output_format(fields, response_format),
            thinking_budget=self.max_thinking_tokens if budget is None else budget,
        )


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise invalid("logit_bias", f"its keys must be token ids, not `{key[:40]}`") from None
