"""Input chains in a pool of processes, for chains that hold the GIL too long for threads."""

import io
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from tokenlane.apis.observability.logs import configure_logging, request_id
from tokenlane.deployment import Deployment
from tokenlane.pipeline.errors import ConfigError, RequestError, ServerError
from tokenlane.pipeline.hooks import started
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.wiring import build_models

_PIECE_BYTES = 16 << 20  # A result is copied with the GIL held, and pictures make it huge.

# In one of the pool's processes:
_models: dict[str, ServedModel] = {}
_plugins = ExitStack()
_unsent = io.BytesIO()


class PreprocessPool:
    """Each process is a pool of one, so that a death fails only the request that it had."""

    def __init__(self, deployment: Deployment, infos: Sequence[ModelInfo]) -> None:
        self._deployment, self._infos = deployment, infos
        self._idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()

    def start(self) -> None:
        """Blocks until all are ready, or raises `ConfigError`."""
        spawned = [self._spawn() for _ in range(self._deployment.preprocess.workers)]
        for process in spawned:
            self._idle.put(process)
        try:
            for process in spawned:
                process.submit(_load).result()
        except BrokenProcessPool:
            raise ConfigError("a preprocessing worker ended while it was starting") from None

    def prepare(self, name: str, request: InputRequest, explain: bool = False) -> None:
        """Blocks."""
        work = partial(_prepare, name, _pickled(request), request_id.get(), explain)
        process = self._idle.get()
        try:
            try:
                job = process.submit(work)
            except BrokenProcessPool:  # It died while idle.
                job = (process := self._spawn()).submit(work)
            (file := _Yielding()).write(piece := job.result())
            while len(piece) == _PIECE_BYTES:
                file.write(piece := process.submit(_next_piece).result())
            file.seek(0)
            prepared = pickle.load(file)
        except BrokenProcessPool:
            process = self._spawn()
            raise ServerError("The process that prepared this request has died.") from None
        finally:
            self._idle.put(process)
        for field in request.__struct_fields__:
            setattr(request, field, getattr(prepared, field))

    def close(self) -> None:
        while not self._idle.empty():
            with (process := self._idle.get()), suppress(BrokenProcessPool):
                process.submit(_stop)

    def _spawn(self) -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _start, (self._deployment, self._infos)
        )
        process.submit(_load)  # It would otherwise start only with the first request.
        return process


class _Yielding(io.BytesIO):
    """Pickle calls it for each frame, and in a Python method other threads get the GIL."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size)

    def readinto(self, target: Any, /) -> int:
        """For a long value, such as a picture."""
        view, done = memoryview(target), 0
        while count := super().readinto(view[done : done + _PIECE_BYTES]):
            done += count
        return done

    def write(self, data: Any, /) -> int:
        return super().write(data)


def _pickled(request: InputRequest) -> bytes:
    pickler = pickle.Pickler(file := _Yielding())
    # A memo of millions of values grows with the GIL held. Only a plugin's state may need one.
    pickler.fast = not request.state
    pickler.dump(request)
    return file.getvalue()


def _start(deployment: Deployment, infos: Sequence[ModelInfo]) -> None:
    def end_with_the_server() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    configure_logging(deployment.server)
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_the_server, daemon=True).start()
    _models.update((model.name, model) for model in build_models(deployment, None, infos))


@cache
def _load() -> None:
    """Apart from `_start`, whose errors the pool would not pass on."""
    own = [model for model in _models.values() if not model.base]
    _plugins.enter_context(started(step for model in own for step in model.input_steps()))


def _stop() -> None:
    _plugins.close()


def _prepare(name: str, pickled: bytes, its_id: str | None, explain: bool) -> bytes:
    request: InputRequest = pickle.loads(pickled)
    request_id.set(its_id)
    _load()
    try:
        _models[name].chain_for(request).run(request, explain=explain)
    except RequestError as error:  # A plugin's own subclass may not unpickle.
        if isinstance(error, ServerError):
            raise ServerError(str(error), code=error.code, status=error.status) from None
        raise RequestError(
            str(error), param=error.param, code=error.code, status=error.status
        ) from None
    for key, value in request.state.items():
        try:
            pickle.dumps(value)
        except Exception:
            message = f"`request.state[{key!r}]` must pickle, to leave a preprocessing worker."
            raise ServerError(message) from None
    _unsent.seek(0)
    _unsent.truncate()
    pickle.dump(request, _unsent)
    _unsent.seek(0)
    return _next_piece()


def _next_piece() -> bytes:
    if len(piece := _unsent.read(_PIECE_BYTES)) < _PIECE_BYTES:
        _unsent.truncate(0)
    return piece
