"""A model that runs in a worker process on this machine."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tokenlane.engine.grammar.server.compiler import Compiler
from tokenlane.engine.grammar.server.deferral import DeferredTools
from tokenlane.engine.grammar.server.delivery import HeldGrammars
from tokenlane.engine.grammar.server.fork_client import ForkServerClient
from tokenlane.engine.grammar.server.vocabulary import grammar_vocabulary
from tokenlane.engine.local.client import Results, WorkerClient, gone
from tokenlane.engine.local.messages import (
    Compiling,
    Encode,
    Load,
    LocalOptions,
    NextGrammar,
    Placement,
    Ready,
    Submit,
    Transcribe,
)
from tokenlane.engine.local.packed_steps import PackedStep
from tokenlane.engine.local.process import WorkerProcess
from tokenlane.engine.vision.preprocessing import Preprocessor, pack_arrays
from tokenlane.engine.vision.server.expansion import PlaceholderExpander
from tokenlane.pipeline.audio.window import Window, WindowExecutor, WindowTokens
from tokenlane.pipeline.errors import ConfigError, RequestError, ServerError
from tokenlane.pipeline.executor import (
    Capabilities,
    EncodingRequest,
    Executor,
    GenerationRequest,
    Statistics,
    Step,
    StepStream,
)
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.pacing import give_way

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 60


class LocalExecutor(Executor, WindowExecutor):
    """Restarts a worker that dies or hangs. Until one is ready, requests get a 503."""

    options_type = LocalOptions
    takes_adapters = True

    def __init__(self, options: LocalOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", options.device):
            raise ConfigError(f"`device` must be auto, cpu, cuda or cuda:N, not `{options.device}`")
        options.cache_bytes()  # A fault must show before any weights load.
        self._options = options
        self._ready = Ready(model.context_length, [])
        self._worker: WorkerClient | None = None
        self._keeper: asyncio.Task[None] | None = None
        self.spare_process: WorkerProcess | None = None  # started early, for `start` to take
        self._forks = ForkServerClient(model, "tokenlane.engine.grammar.compilation.fork_server")
        self._compiler = Compiler(self._forks, self._make_room)
        self._deferred: dict[int, DeferredTools] = {}  # by the id of their sequence
        self._extensions: set[asyncio.Task[None]] = set()
        generates = model.task == "generate"
        self._expander = PlaceholderExpander(model) if model.takes_images and generates else None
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
        return bool(self._worker and self._worker.healthy)

    def notes(self) -> list[str]:
        return self._ready.notes

    async def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        await self._start_worker()
        self._keeper = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        for task in self._extensions:
            task.cancel()
        await self._forks.stop()
        if self._worker:
            await self._worker.stop()

    async def _start_worker(self) -> None:
        process, self.spare_process = self.spare_process or WorkerProcess(), None
        worker = self._worker = WorkerClient(process, lambda statistics: self.report(statistics))
        await self._forks.use(process.compilations)
        worker.on_wanted_tools, self._deferred = self._add_tools, {}
        self._held_grammars, model = HeldGrammars(worker.send), self.model
        if self._expander:
            self._expander.forget_all()
        generates = model.task == "generate"
        load = Load(
            source=model.source,
            folder=str(model.folder),
            context_length=model.context_length,
            options=self._options,
            vocabulary=await asyncio.to_thread(grammar_vocabulary, model) if generates else None,
            task=model.task,
            images=model.takes_images,
            trust_remote_code=model.trust_remote_code,
            adapters={name: str(folder) for name, folder in model.adapters.items()},
            languages=list(model.languages),
            control_tokens=_control_tokens(model) if model.task == "transcribe" else {},
        )
        self._ready = await worker.start(load)
        self.report(Statistics(fallbacks=self._ready.fallbacks))

    async def _keep_running(self) -> None:
        """Restarts a dead engine. The pause doubles for as long as it keeps failing."""
        pause, fault = _FIRST_PAUSE_SECONDS, ""
        while self._worker:
            if not fault:
                began = time.monotonic()
                fault = await self._worker.watch(self._options.step_timeout)
                if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                    pause = _FIRST_PAUSE_SECONDS
            logger.error("The engine of `%s` restarts in %g s: %s", self.model.source, pause, fault)
            await self._worker.stop()
            self.report(Statistics(restarts=1))
            await asyncio.sleep(pause)
            pause, fault = min(2 * pause, _LONGEST_PAUSE_SECONDS), ""
            try:
                await self._start_worker()
                if self._ready.fallbacks:
                    notes = "; ".join(self._ready.notes)
                    logger.warning("The engine of `%s` %s", self.model.source, notes)
            except (ConfigError, OSError) as error:
                fault = str(error)

    def _running_worker(self) -> WorkerClient:
        if not (self._worker and self._worker.healthy):
            raise gone()
        return self._worker

    def prompt_length(self, token_ids: Sequence[int], images: Sequence[Image]) -> int:
        return len(
            self._expander.expand(token_ids, images)[0] if self._expander and images else token_ids
        )

    async def submit(self, request: GenerationRequest) -> StepStream:
        worker, expander = self._running_worker(), self._expander if request.images else None
        constraint, deferring = request.constraint, self._deferred
        tools = (
            DeferredTools(self._compiler, constraint) if constraint and constraint.tools else None
        )
        grammar, cues = None, dict[str, list[str]]()
        if tools:
            grammar, cues = await tools.begin(), await tools.cues()
        elif constraint:
            grammar = await self._compiler.compile(constraint)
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
            worker.check_health()
            if expander.deliver(keys, prepared, worker.send):
                break
        plain = replace(request, token_ids=ids, constraint=None, images=())
        work_id, results = worker.open()
        with self._held_grammars.sending(grammar) as needed:
            worker.send(Submit(work_id, plain, needed, placements, cues))
        if tools and cues:
            deferring[work_id] = tools
        if expander:
            expander.forget(worker.send)

        def close(started: bool) -> None:
            worker.abort(work_id)
            deferring.pop(work_id, None)
            if expander and not started and worker.healthy:
                expander.forget(worker.send, abandoned=keys)

        return _Stream(results, close)

    def _make_room(self, compilations: int) -> None:
        if self._worker and self._worker.healthy:
            self._worker.send(Compiling(compilations))

    def _add_tools(self, work_id: int, names: list[str]) -> None:
        async def extend(worker: WorkerClient, held: HeldGrammars, tools: DeferredTools) -> None:
            try:
                with held.sending(await tools.add(names)) as needed:
                    assert needed is not None
                    worker.send(NextGrammar(work_id, needed))
            except RequestError as error:
                worker.fail(work_id, error)
            except Exception:  # The sequence would wait for ever.
                logger.exception("A tool's grammar could not be built")
                worker.fail(work_id, ServerError("A tool's grammar could not be built."))

        if self._worker and (tools := self._deferred.get(work_id)):
            task = asyncio.create_task(extend(self._worker, self._held_grammars, tools))
            self._extensions.add(task)
            task.add_done_callback(self._extensions.discard)

    async def encode(self, requests: Sequence[EncodingRequest]) -> list[bytes]:
        worker = self._running_worker()
        opened: list[tuple[int, Results]] = []
        try:
            for request in requests:
                await give_way()
                pixels = {}
                if request.image and self._preprocess:
                    pixels = pack_arrays(await asyncio.to_thread(self._preprocess, request.image))
                opened.append(worker.open())
                ids, types = list(request.token_ids), list(request.type_ids)
                rest = (request.dimensions, request.share, request.unpooled_tokens)
                worker.send(Encode(opened[-1][0], ids, types, pixels, *rest))
            return [await _next(results) for _, results in opened]
        finally:
            for work_id, _ in opened:
                worker.abort(work_id)

    async def transcribe(self, window: Window) -> WindowTokens:
        worker = self._running_worker()
        work_id, results = worker.open()
        try:
            worker.send(Transcribe(work_id, window))
            tokens: WindowTokens = await _next(results)
            return tokens
        finally:
            worker.abort(work_id)


def _control_tokens(model: ModelInfo) -> dict[str, int]:
    return {token.content: i for i, token in model.tokenizer.get_added_tokens_decoder().items()}


async def _next(results: Results) -> Any:
    if isinstance(result := await results.get(), RequestError):
        raise result
    return result


class _Stream:
    def __init__(self, results: Results, close: Callable[[bool], None]) -> None:
        self._results, self._close, self._started = results, close, False

    async def next(self) -> Step:
        step: Step | PackedStep = await _next(self._results)
        self._started = True
        return step if isinstance(step, Step) else await step.unpacked()

    def close(self) -> None:
        self._close(self._started)
