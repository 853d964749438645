"""A deployment at work, and its replacement by the next with no request dropped."""

import asyncio
import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from tokenlane.apis.app import drained, reconfigure, remember_keys
from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.observability.logs import configure_logging
from tokenlane.deployment import Deployment
from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.executor import Executor, Statistics
from tokenlane.preprocess_pool import PreprocessPool
from tokenlane.rereading import Tokenizers, reread_models, tokenizers_of
from tokenlane.sharing import Executors
from tokenlane.wiring import build_models, format_warnings, read_models

logger = logging.getLogger(__name__)

Say = Callable[[str], None]


class RunningDeployment:
    """Its models, with their plugins started but not their executors. Making one blocks."""

    def __init__(
        self,
        deployment: Deployment,
        file: Path | None,
        earlier: "RunningDeployment | None" = None,
        *,
        on_loopback: bool,
    ) -> None:
        self.deployment, self.file, self.on_loopback = deployment, file, on_loopback
        settings = deployment.server
        if not settings.inspect or (settings.inspect == "auto" and not on_loopback):
            if settings.inspect_requests:
                logger.warning("`server.inspect_requests` keeps nothing while the inspector is off")
            settings = replace(settings, inspect=False, inspect_requests=0)
        self.settings = settings
        self.executors: Executors = Executors(earlier.executors if earlier else None)
        with ExitStack() as stack:
            infos = (
                reread_models(deployment, file, earlier.tokenizers)
                if earlier
                else read_models(deployment, file)
            )
            self.tokenizers: Tokenizers = tokenizers_of(infos)
            pool = stack.enter_context(closing(PreprocessPool(deployment, infos)))
            preprocess = pool.prepare if deployment.preprocess.workers else None
            self.models = build_models(deployment, file, infos, self.executors, preprocess)
            for model in (each for each in self.models if not each.base):
                with registry.blaming(f"model `{model.name}`"):
                    stack.enter_context(model.plugins_started())
            pool.start()
            self.close = stack.pop_all().close  # It blocks too.

    def has(self, executor: Executor) -> bool:
        return any(model.executor is executor for model in self.models)


class Succession:
    """The deployment that is served, the next, and those that still finish their requests."""

    def __init__(self, first: RunningDeployment) -> None:
        self.current = first
        self._next: RunningDeployment | None = None
        self._live = [first]
        self._started: list[Executor] = []
        self._retiring: set[asyncio.Task[None]] = set()

    async def start(self, app: AdmissionMiddleware, say: Say) -> None:
        self._app = app
        await self._start_executors(self.current, say)

    async def prepare(self, deployment: Deployment) -> None:
        """Has it ready beside the current one, or raises `ConfigError` and changes nothing."""
        registry.rescan()
        try:
            self._next = await asyncio.to_thread(self._build, deployment)
            await self._start_executors(self._next, lambda line: logger.info(line.strip()))
            await remember_keys(self._app, self._next.settings)
        except ConfigError:
            await self.discard()
            raise
        except (Exception, SystemExit) as error:
            await self.discard()
            raise ConfigError(repr(error)) from error

    def commit(self) -> None:
        assert self._next is not None
        old, self.current, self._next = self.current, self._next, None
        configure_logging(self.current.settings)
        reconfigure(self._app, self.current.models, self.current.settings)
        self._retiring.add(task := asyncio.create_task(self._retire(old)))
        task.add_done_callback(self._retiring.discard)

    async def discard(self) -> None:
        if unused := self._next:
            self._next = None
            await self._stop(unused)
        asyncio.get_running_loop().call_soon(_collect)

    async def stop_executors(self) -> None:
        for task in self._retiring:
            task.cancel()
        while self._started:
            await self._started.pop().stop()

    def close(self) -> None:
        """Blocks."""
        while self._live:
            self._live.pop().close()

    def _build(self, deployment: Deployment) -> RunningDeployment:
        now = self.current
        built = RunningDeployment(deployment, now.file, now, on_loopback=now.on_loopback)
        self._live.append(built)
        return built

    async def _start_executors(self, running: RunningDeployment, say: Say) -> None:
        for model in running.models:
            for warning in () if model.base else format_warnings(model):
                say(f"Warning: {model.name}: {warning}")
            if not any(model.executor is each for each in self._started):
                tools, reasoning = model.info.tool_format, model.info.reasoning_format
                formats = f"tools: {tools or 'none'}, reasoning: {reasoning or 'none'}"
                say(f"Loading {model.name} ({formats})")
                self._started.append(model.executor)
                await model.executor.start()
                for note in model.executor.notes():
                    say(f"  {note}")

    async def _retire(self, old: RunningDeployment) -> None:
        await drained(self._app, old.models)
        await self._stop(old)
        asyncio.get_running_loop().call_soon(_collect)  # once this frame has let go of it

    async def _stop(self, old: RunningDeployment) -> None:
        await asyncio.to_thread(old.close)
        self._live.remove(old)
        for executor in _unused(self._started, self._live, old):
            executor.report(Statistics())
            try:
                await executor.stop()
            except Exception:
                logger.exception("An executor failed to stop")
            self._started.remove(executor)


def _collect() -> None:
    """A deployment's models refer to each other, and hold hundreds of megabytes in few objects."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _unused(
    started: Sequence[Executor], live: Sequence[RunningDeployment], old: RunningDeployment
) -> list[Executor]:
    return [x for x in started if old.has(x) and not any(each.has(x) for each in live)]
