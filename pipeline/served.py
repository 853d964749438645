"""A model under its served name: its chains and its executor, put together."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tokenlane.pipeline.chain import InputChain, OutputChain, run_processor
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.executor import Executor, GenerationRequest
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import ChainKind, Component, InputProcessor
from tokenlane.pipeline.reply import Choice, Reply
from tokenlane.pipeline.request import Chat, InputRequest
from tokenlane.pipeline.resolve import resolve


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    info: ModelInfo
    input: Mapping[ChainKind, InputChain]
    output: OutputChain
    constrain: InputProcessor
    executor: Executor

    def notes(self) -> list[str]:
        """What the processors found out about the model, for the operator."""
        steps: list[tuple[str, Component]] = [*self.output.steps]
        steps += (step for chain in self.input.values() for step in chain.steps)
        found = [f"{name}: {n}" for name, step in steps for n in step.notes()]
        return list(dict.fromkeys(found))

    def prepare(self, request: InputRequest) -> None:
        """Run the input chain. It may be slow, so never call it on the event loop."""
        self.input["chat" if isinstance(request.payload, Chat) else "completion"].run(request)

    async def generate(self, requests: Sequence[InputRequest], n: int = 1) -> Reply:
        """Start `n` choices for each request. Any refusal is raised here, with nothing running."""
        resolved = await asyncio.to_thread(lambda: [self._resolve(each) for each in requests])
        reply = Reply(n)
        try:
            for request, generation in zip(requests, resolved, strict=True):
                for index in range(n):
                    chain = self.output.open(request)
                    steps = await self.executor.submit(_for_choice(generation, index))
                    reply.choices.append(Choice(request, chain, steps))
        except BaseException:
            reply.close()
            raise
        return reply

    def _resolve(self, request: InputRequest) -> GenerationRequest:
        self.prepare(request)
        run_processor("constrain", self.constrain, request)
        return resolve(request, self.info, self.executor.capabilities)


def _for_choice(request: GenerationRequest, index: int) -> GenerationRequest:
    """With one seed for all, the choices would be identical."""
    if request.seed is None:
        return request
    return replace(request, seed=(request.seed + index) % 2**64)


def select_model(models: Sequence[ServedModel], name: str | None) -> ServedModel:
    if not name and len(models) == 1:
        return models[0]
    for model in models:
        if model.name == name:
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
