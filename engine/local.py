"""A model that runs in a worker process on this machine."""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tokenlane.engine.connection import Results, Worker
from tokenlane.engine.grammar.compiler import Compiler
from tokenlane.engine.grammar.vocabulary import grammar_vocabulary
from tokenlane.engine.messages import (
    Compiling,
    Encode,
    Load,
    LocalOptions,
    Placement,
    Ready,
    Submit,
)
from tokenlane.engine.vision.expansion import Expander
from tokenlane.engine.vision.preprocessing import Preprocessor, pack_arrays
from tokenlane.pipeline.errors import ConfigError, ServerError
from tokenlane.pipeline.executor import (
    Capabilities,
    EncodingRequest,
    Executor,
    GenerationRequest,
    Step,
    StepStream,
)
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo


class LocalExecutor(Executor):
    options_type = LocalOptions

    def __init__(self, options: LocalOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", options.device):
            raise ConfigError(f"`device` must be auto, cpu, cuda or cuda:N, not `{options.device}`")
        options.cache_bytes()  # A fault must show before any weights load.
        self._options = options
        self._ready = Ready(model.context_length, [])
        self._worker = Worker()
        generates = model.task == "generate"
        self._expander = Expander(model) if model.takes_images and generates else None
        self._preprocess = (
            Preprocessor(model.folder) if model.takes_images and not generates else None
        )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            context_length=self._ready.context_length,
            prompt_logprobs=True,
            grammars=True,
            images=self.model.takes_images,
            embedding_size=self._ready.embedding_size,
        )

    @property
    def healthy(self) -> bool:
        return self._worker.healthy

    def notes(self) -> list[str]:
        return self._ready.notes

    async def start(self) -> None:
        model, worker = self.model, self._worker
        self._ready = await worker.start(
            Load(
                source=model.source,
                folder=str(model.folder),
                context_length=model.context_length,
                options=self._options,
                vocabulary=grammar_vocabulary(model) if model.task == "generate" else None,
                task=model.task,
                images=model.takes_images,
            )
        )
        self._compiler = Compiler(worker.forge, lambda count: worker.send(Compiling(count)))

    async def stop(self) -> None:
        await self._worker.stop()

    def prompt_length(self, token_ids: Sequence[int], images: Sequence[Image]) -> int:
        return len(
            self._expander.expand(token_ids, images)[0] if self._expander and images else token_ids
        )

    async def submit(self, request: GenerationRequest) -> StepStream:
        worker, expander = self._worker, self._expander if request.images else None
        worker.check_health()
        grammar = await self._compiler.compile(request.constraint) if request.constraint else None
        ids, placements, keys = (
            request.token_ids,
            list[Placement](),
            [x.key for x in request.images],
        )
        while expander:
            expanded, placements, prepared = await asyncio.to_thread(
                expander.expand, request.token_ids, request.images
            )
            ids = tuple(expanded)
            if expander.deliver(keys, prepared, worker.send):
                break
        work_id, results = worker.open()
        worker.send(
            Submit(
                work_id,
                replace(request, token_ids=ids, constraint=None, images=()),
                grammar,
                placements,
            )
        )
        if expander:
            expander.forget(worker.send)

        def close(started: bool) -> None:
            worker.abort(work_id)
            if expander and not started:
                expander.forget(worker.send, abandoned=keys)

        return _Stream(results, close)

    async def encode(self, requests: Sequence[EncodingRequest]) -> list[bytes]:
        opened: list[tuple[int, Results]] = []
        try:
            for request in requests:
                pixels = {}
                if request.image and self._preprocess:
                    pixels = pack_arrays(await asyncio.to_thread(self._preprocess, request.image))
                opened.append(self._worker.open())
                ids, types = list(request.token_ids), list(request.type_ids)
                self._worker.send(Encode(opened[-1][0], ids, types, pixels, request.dimensions))
            return [await _next(results) for _, results in opened]
        finally:
            for work_id, _ in opened:
                self._worker.abort(work_id)


async def _next(results: Results) -> Any:
    if isinstance(result := await results.get(), ServerError):
        raise result
    return result


class _Stream:
    def __init__(self, results: Results, close: Callable[[bool], None]) -> None:
        self._results, self._close, self._started = results, close, False

    async def next(self) -> Step:
        step: Step = await _next(self._results)
        self._started = True
        return step

    def close(self) -> None:
        self._close(self._started)
