"""A model under its served name: its chains and its executor, put together."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenlane.pipeline.chain import InputChain, OpenChain, OutputChain, run_processor
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.executor import EncodingRequest, Executor, GenerationRequest
from tokenlane.pipeline.model import ModelInfo, Task
from tokenlane.pipeline.observer import RequestObserver
from tokenlane.pipeline.processor import ChainKind, Component, InputProcessor
from tokenlane.pipeline.reply import Choice, Reply
from tokenlane.pipeline.request import Chat, Completion, Embedding, InputRequest
from tokenlane.pipeline.resolve import resolve, resolve_encoding

_CHOICES_AT_ONCE = 16  # Then other requests get a turn.
_CHAINS: dict[type, ChainKind] = {Chat: "chat", Completion: "completion", Embedding: "embedding"}


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """All that an API may ask of a model. It holds no state of any request."""

    name: str
    info: ModelInfo
    input: Mapping[ChainKind, InputChain]
    output: OutputChain
    constrain: InputProcessor
    executor: Executor
    base: str = ""  # If this is an adapter, the name of the model that it adapts.
    preprocess: Callable[[str, InputRequest], None] | None = None  # runs input chains elsewhere
    # Each request works on a copy of the model with its own.
    observer: RequestObserver = field(default_factory=RequestObserver)

    def notes(self) -> list[str]:
        """What the processors found out about the model, for the operator."""
        steps: list[tuple[str, Component]] = [*self.output.steps]
        steps += (step for chain in self.input.values() for step in chain.steps)
        found = [f"{name}: {n}" for name, step in steps for n in step.notes()]
        return list(dict.fromkeys(found))

    def prepare(self, request: InputRequest) -> None:
        """Run the input chain. It may be slow, so never call it on the event loop."""
        self.apply_caller_settings(request)
        if self.preprocess:
            self.preprocess(self.name, request)
        else:
            self.chain_for(request).run(request)
        self.observer.prepared(request.timings, request.prompt or request.token_ids)

    def apply_caller_settings(self, request: InputRequest) -> None:
        request.cache_salt = self.observer.cache_salt
        request.token_limit = request.token_limit or self.observer.token_limit

    def chain_for(self, request: InputRequest) -> InputChain:
        return self.input[_CHAINS[type(request.payload)]]

    def count_tokens(self, request: InputRequest) -> int:
        """Prepares it, and counts its images' tokens too. The executor must have started."""
        request.context_length = self.executor.capabilities.context_length
        self.prepare(request)
        return self.executor.prompt_length(request.token_ids or (), request.images)

    async def encode(
        self, requests: Sequence[InputRequest], dimensions: int | None = None
    ) -> list[bytes]:
        def resolved(request: InputRequest) -> EncodingRequest:
            able = self.executor.capabilities
            request.token_limit = able.context_length
            self.prepare(request)
            return resolve_encoding(request, self.info, able, dimensions)

        return await self.executor.encode(
            await asyncio.to_thread(lambda: list(map(resolved, requests)))
        )

    async def generate(
        self, requests: Sequence[InputRequest], n: int = 1, *, confirm: bool = True
    ) -> Reply:
        """Start `n` choices for each request. Any refusal is raised here, with nothing running.

        Without `confirm` it does not wait in a remote engine's queue, so the reply may fail later.
        """
        return await self._start(requests, n, self.output, confirm=confirm)

    async def score(self, requests: Sequence[InputRequest]) -> list[list[float]]:
        """The logprob of each request's `label_token_ids` as its next token.

        There is no text, so the output chain has no part in it.
        """
        scores: list[list[float]] = [[] for _ in requests]
        with closing(await self._start(requests, 1, None, confirm=True)) as reply:
            async with aclosing(reply.events()) as steps:
                async for index, _ in steps:
                    for token in reply.choices[index].last_tokens:
                        assert token.logprobs is not None
                        scores[index] = [logprob for _, logprob in token.logprobs.top]
        return scores

    async def _start(
        self, requests: Sequence[InputRequest], n: int, output: OutputChain | None, *, confirm: bool
    ) -> Reply:
        resolved = await asyncio.to_thread(lambda: [self._resolve(each) for each in requests])
        reply, streams = Reply(n), []
        try:
            for request, (generation, prompt_tokens) in zip(requests, resolved, strict=True):
                for index in range(n):
                    chain = await _open(output, request)
                    steps = await self.executor.submit(_for_choice(generation, index))
                    reply.choices.append(
                        Choice(request, prompt_tokens, chain, steps, self.observer)
                    )
                    streams.append(steps)
                    if not len(streams) % _CHOICES_AT_ONCE:
                        await asyncio.sleep(0)
            if confirm and streams:  # Later ones may be queued until this one has been read.
                await self.executor.confirm(streams[0])
        except BaseException:
            reply.close()
            raise
        return reply

    def _resolve(self, request: InputRequest) -> tuple[GenerationRequest, int]:
        request.token_limit = self.executor.capabilities.context_length
        length = self.count_tokens(request)
        run_processor("constrain", self.constrain, request)
        self.observer.prepared(request.timings[-1:], None)
        generation = resolve(request, self.info, self.executor.capabilities, length)
        return replace(generation, adapter=self.name) if self.base else generation, length


async def _open(output: OutputChain | None, request: InputRequest) -> OpenChain:
    if output is None:
        return OpenChain(())
    return output.open(request) if output.inline else await asyncio.to_thread(output.open, request)


def _for_choice(request: GenerationRequest, index: int) -> GenerationRequest:
    """With one seed for all, the choices would be identical."""
    if request.seed is None:
        return request
    return replace(request, seed=(request.seed + index) % 2**64)


def select_model(
    models: Sequence[ServedModel], name: str | None, task: Task | None = None
) -> ServedModel:
    """With no name, the only model that can do the task. Adapters must be named."""
    fitting = [m for m in models if task in (None, m.info.task) and not m.base] or models
    found = [m for m in models if m.name == name] if name else fitting if len(fitting) == 1 else []
    for model in found:
        if task not in (None, model.info.task):
            message = f"The model `{model.name}` cannot {task}: its task is to {model.info.task}."
            raise RequestError(message, param="model")
        return model
    served = ", ".join(f"`{model.name}`" for model in models)
    if not name:
        raise RequestError(f"`model` is required: this server has {served}.", param="model")
    raise RequestError(
        f"The model `{name[:200]}` does not exist. This server has {served}.",
        param="model",
        code="model_not_found",
        status=404,
    )


def select_adapter(models: Sequence[ServedModel], model: ServedModel, name: str) -> ServedModel:
    """Among those that the deployment lists for `model`. The name is never taken for a path."""
    adapters = [model] if model.base else [each for each in models if each.base == model.name]
    for adapter in adapters:
        if adapter.name == name:
            return adapter
    listed = ", ".join(f"`{adapter.name}`" for adapter in adapters) or "none"
    raise RequestError(
        f"`lora_path` must be the name of an adapter of `{model.name}`, which has {listed}.",
        param="lora_path",
    )
