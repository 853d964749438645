"""Sends a batch's lines through the application, as a client would, but with no socket."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from tokenlane.apis.http.admission import BATCH_LINE, AdmissionMiddleware
from tokenlane.apis.http.auth import Tenant
from tokenlane.apis.http.context import RequestContext
from tokenlane.apis.http.own_requests import post
from tokenlane.apis.openai.batches.lines import Line, answered, unsent
from tokenlane.apis.openai.store.batch_lease import LineResult
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.executor import Executor
from tokenlane.pipeline.model import Task
from tokenlane.pipeline.selection import select_model

Deliver = Callable[[LineResult], Awaitable[None]]

_LINES_BESIDE_LIVE = 4  # in flight, while a client waits for the same model
_MOST_BYTES = 16 << 20  # of the lines in flight
_PAGE_LINES, _PAGE_BYTES = 64, 1 << 20
_PASSING_FAULTS = (429, 502, 503, 504)
_PAUSES_SECONDS = (0.5, 1, 2, 4)  # before each further try
_POLL_SECONDS = 0.1


class Dispatcher:
    """Runs one batch's lines, `concurrency` at a time, and fewer beside live traffic."""

    def __init__(
        self,
        app: AdmissionMiddleware,
        owner: str,
        batch_id: str,
        concurrency: int,
        paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self._app, self._batch_id, self._concurrency = app, batch_id, concurrency
        self._tenant, self._paused = Tenant(owner), paused
        self._lines = self._bytes = 0  # in flight
        self._freed = asyncio.Event()

    async def run(self, lines: Iterator[Line], deliver: Deliver) -> None:
        """Each line is delivered once, as it ends. `lines` may block."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while page := await asyncio.to_thread(next_page, lines):
                    for line in page:
                        await self._wait_for_room(line)
                        self._lines, self._bytes = self._lines + 1, self._bytes + len(line.body)
                        tasks.create_task(self._answer(line, deliver))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _wait_for_room(self, line: Line) -> None:
        while self._lines >= self._most_lines(line) or self._bytes > _MOST_BYTES:
            self._freed.clear()
            with suppress(TimeoutError):  # The live requests may have ended.
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._freed.wait()

    def _most_lines(self, line: Line) -> int:
        live, executor = self._app.live_models(), self._executor(line)
        shared = any(x.name in live and x.executor is executor for x in self._app.models)
        return min(self._concurrency, _LINES_BESIDE_LIVE) if shared else self._concurrency

    def _executor(self, line: Line) -> Executor | None:
        """None if its route will refuse it."""
        self._tenant = self._app.tenants.get(self._tenant.owner, self._tenant)  # after a reload
        models = [model for model in self._app.models if self._tenant.may_use(model.name)]
        with suppress(RequestError):
            task: Task = "embed" if line.url == "/v1/embeddings" else "generate"
            return select_model(models, line.model, task).executor
        return None

    async def _answer(self, line: Line, deliver: Deliver) -> None:
        try:
            await deliver(unsent(line, line.fault) if line.fault else await self._try(line))
        finally:
            self._lines, self._bytes = self._lines - 1, self._bytes - len(line.body)
            self._freed.set()

    async def _try(self, line: Line) -> LineResult:
        """A restart of the engine, a reload or a shutdown must not use up the lines."""
        for pause in (*_PAUSES_SECONDS, None):
            while self._app.draining or self._paused() or self._is_down(line):
                await asyncio.sleep(_POLL_SECONDS)
            context, reply = await self._send(line)
            if context.status not in _PASSING_FAULTS or pause is None:
                break
            await asyncio.sleep(pause)
        if sum(map(len, reply)) > _PAGE_BYTES:
            return await asyncio.to_thread(answered, line, context, reply)
        return answered(line, context, reply)

    def _is_down(self, line: Line) -> bool:
        executor = self._executor(line)
        return executor is not None and not executor.healthy

    async def _send(self, line: Line) -> tuple[RequestContext, list[bytes]]:
        scope = {
            "scheme": "http",
            "path": line.url,
            "raw_path": line.url.encode(),
            "headers": [(b"content-type", b"application/json")],
            "state": {BATCH_LINE: (self._tenant, self._batch_id)},
        }
        return await post(self._app, scope, line.body, hung_up=asyncio.Event())


def next_page(lines: Iterator[Line]) -> list[Line]:
    """Enough to be worth a trip to a thread. Empty at the end."""
    page, size = [], 0
    for line in lines:
        page.append(line)
        if len(page) == _PAGE_LINES or (size := size + len(line.body)) >= _PAGE_BYTES:
            break
    return page
