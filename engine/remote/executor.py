"""What the executors for all remote engines share."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenlane.engine.remote.client import EngineFault, RemoteOptions, Stalled, UpstreamClient
from tokenlane.engine.remote.gate import EngineGate, GatedStream
from tokenlane.engine.remote.grammars import Notation, Translator
from tokenlane.engine.remote.health import HealthMonitor
from tokenlane.engine.remote.label_rounds import LabelRounds
from tokenlane.engine.remote.model_cards import ModelCard, find_card
from tokenlane.engine.remote.stream import RemoteStream, UpstreamResponse
from tokenlane.engine.remote.stream_parser import StreamParser
from tokenlane.engine.remote.tokenizer_check import TokenizerCheck
from tokenlane.pipeline.errors import ConfigError, RequestError, ServerError
from tokenlane.pipeline.executor import Capabilities, Executor, GenerationRequest, Step, StepStream
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.model import ModelInfo

_HEALTH_SECONDS = 15
_CONFIRM_SECONDS = 10  # Then a stream begins regardless, so that keep-alives can flow.
_LEAST_TEMPERATURE = 1e-5
_PENALTY_RANGE = 1e6


class _Tokenized(Struct):
    tokens: Annotated[list[int], Meta(min_length=1)]  # Another kind of engine finds no text.


class RemoteExecutor(Executor):
    """Does the HTTP, the health and the grammars. An adapter gives `body` and `parser`."""

    options_type = RemoteOptions

    engine: ClassVar[str]
    route: ClassVar[str]
    route_advice: ClassVar[str] = ""  # for an engine that refuses the route
    health_route: ClassVar[str] = "/health"
    most_labels: ClassVar[int | None] = None  # that it scores in one request
    notation: ClassVar[Notation] = "tag"
    takes_images: ClassVar[bool] = True
    scores_prompts: ClassVar[bool] = True
    engine_fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: RemoteOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        if model.task != "generate":
            raise ConfigError(f"it only generates, and this model's task is to {model.task}")
        self.client = UpstreamClient(options, model.context_length)
        self._health = HealthMonitor(
            self.client,
            self.health_route,
            self._handshake,
            min(options.token_timeout, _HEALTH_SECONDS),
        )
        self._translator = Translator(model, self.notation)
        self._compared = False
        self.card = ModelCard(options.model)  # Each handshake looks it up again.
        self._gate = EngineGate(options.queue_places)

    @abstractmethod
    def body(self, request: GenerationRequest, grammar: str | None) -> Json:
        """Raises `RequestError` for what the engine cannot do. With images, it runs in a thread."""

    @abstractmethod
    def parser(self, request: GenerationRequest) -> StreamParser: ...

    def adapt(self, request: GenerationRequest) -> GenerationRequest:
        """The nearest request that is safe for the engine, which `body` and `parser` then get.

        Engines sample in fp32, where these extremes give logits that are infinite or not numbers.
        """
        penalty = min(max(request.repetition_penalty, 1 / _PENALTY_RANGE), _PENALTY_RANGE)
        temperature = request.temperature if request.temperature >= _LEAST_TEMPERATURE else 0
        return replace(request, repetition_penalty=penalty, temperature=temperature)

    def tokenize_body(self, text: str) -> Json:
        return {"prompt": text, "add_special_tokens": False}

    async def context_limit(self) -> int | None:
        """The most tokens, of prompt and reply together, that the engine takes."""
        return self.card.max_model_len

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            context_length=self.client.context_length,
            prompt_logprobs=self.scores_prompts,
            grammars=True,
            images=self.takes_images and self.model.takes_images,
            engine_fields=self.engine_fields,
        )

    @property
    def healthy(self) -> bool:
        return self._health.fault is None

    def notes(self) -> list[str]:
        place = f"{self.engine} at {self.client.url}"
        place += f" (`{self.card.id}`)" if self.card.id else ""
        if self._health.fault:
            return [f"Waiting for {place}: {self._health.fault}. Until then, /health answers 503."]
        tokenizer = "the same tokenizer" if self._compared else "no route to compare tokenizers"
        return [f"{place}, with a context of {self.client.context_length} tokens and {tokenizer}"]

    async def start(self) -> None:
        await self._health.start()

    async def stop(self) -> None:
        await self._health.stop()
        await self._translator.stop()
        await self.client.close()

    async def submit(self, request: GenerationRequest) -> StepStream:
        if self._health.fault:
            message = f"The model's engine is not available: {self._health.fault}."
            raise ServerError(message, code="engine_unavailable", status=503)
        constraint = request.constraint
        grammar = await self._translator.translate(constraint) if constraint else None
        request = self.adapt(request)
        opener, on_fault = partial(self._open, grammar=grammar), partial(self._report, request)
        if self.most_labels and len(set(request.label_token_ids)) > self.most_labels:
            if request.max_tokens > 1 or request.images:
                message = f"Here {self.engine} takes at most {self.most_labels} `label_token_ids`."
                raise RequestError(message, param="label_token_ids")
            self.body(replace(request, label_token_ids=()), grammar)  # for its refusals
            stream: Callable[..., RemoteStream] = partial(LabelRounds, size=self.most_labels)
        else:
            encode = partial(self._encode, request, grammar)
            body = await asyncio.to_thread(encode) if request.images else encode()
            stream, opener = RemoteStream, partial(opener, body=body)
        send = partial(stream, self.client, self.options, request, opener, on_fault)
        return self._gate.open(send, request.share)

    async def confirm(self, steps: StepStream) -> None:
        assert isinstance(steps, GatedStream)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                await steps.begun.wait()
        steps.raise_refusal()

    def _encode(self, request: GenerationRequest, grammar: str | None) -> bytes:
        return msgspec.json.encode(self._named(self.body(request, grammar)))

    def _named(self, body: Json) -> Json:
        """A router before the engine goes by `model`."""
        return {"model": self.card.id} | body if self.card.id else body

    async def _open(
        self, request: GenerationRequest, grammar: str | None = None, body: bytes | None = None
    ) -> tuple[UpstreamResponse, Step]:
        body = body or self._encode(request, grammar)
        return await UpstreamResponse.open(self.client, self.route, body, self.parser(request))

    def _report(self, request: GenerationRequest, fault: EngineFault) -> None:
        if not (request.adapter and fault.status == 404):  # Its other models are still there.
            self._health.report(fault)

    async def _handshake(self) -> None:
        sample = TokenizerCheck(self.model)
        try:
            async with asyncio.timeout(self.options.first_token_timeout):
                self.card = await find_card(self.client, self.options.model, self.model.source)
                limit = await self.context_limit()
                body = self._named(self.tokenize_body(sample.text))
                if theirs := await self.client.ask("/tokenize", _Tokenized, body):
                    sample.compare(theirs.tokens)
                await self._generate_one(sample.token_ids[:2])
        except TimeoutError:
            raise Stalled(self.options.first_token_timeout) from None
        except EngineFault as fault:
            if fault.status not in (401, 403):
                raise
            lack = "it refuses the `api_key`" if self.options.api_key else "it needs an `api_key`"
            raise ConfigError(f"{lack} ({self.client.quote(fault)})") from None
        self.client.context_length = min(
            limit or self.model.context_length, self.model.context_length
        )
        self._compared = theirs is not None

    async def _generate_one(self, token_ids: Sequence[int]) -> None:
        """An engine's own health route may be green while its model hangs."""
        request = GenerationRequest(token_ids=tuple(token_ids), max_tokens=1, temperature=0)
        try:
            upstream, _ = await self._open(request)
        except EngineFault as fault:
            if fault.status >= 500 or fault.status in (401, 408, 429):
                raise
            raise ConfigError(
                f"POST {self.route} gives {fault.status} ({self.client.quote(fault)}). "
                f"Is it {self.engine}{self.route_advice}, and does `model` name its model?"
            ) from None
        upstream.close()
