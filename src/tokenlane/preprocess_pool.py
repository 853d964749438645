"""Input chains in a pool of processes, for chains that hold the GIL too long for threads."""

import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from queue import SimpleQueue

from tokenlane.apis.observability.logs import configure_logging, request_id
from tokenlane.deployment import Deployment
from tokenlane.pipeline.errors import RequestError, ServerError
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.wiring import build_models

_models: dict[str, ServedModel] = {}  # in one of the pool's processes


class PreprocessPool:
    """Each process is a pool of one, so that a death fails only the request that it had."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        for _ in range(deployment.preprocess.workers):
            self._idle.put(self._spawn())

    def prepare(self, name: str, request: InputRequest) -> None:
        """Blocks."""
        process = self._idle.get()
        try:
            try:
                job = process.submit(_prepare, name, request, request_id.get())
            except BrokenProcessPool:  # It died while idle.
                job = (process := self._spawn()).submit(_prepare, name, request, request_id.get())
            prepared = job.result()
        except BrokenProcessPool:
            process = self._spawn()
            raise ServerError("The process that prepared this request has died.") from None
        finally:
            self._idle.put(process)
        for field in request.__struct_fields__:
            setattr(request, field, getattr(prepared, field))

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().shutdown(cancel_futures=True)

    def _spawn(self) -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _start, (self._deployment,)
        )
        process.submit(int)  # It would otherwise start only with the first request.
        return process


def _start(deployment: Deployment) -> None:
    def end_with_the_server() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    configure_logging(deployment.server)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_server, daemon=True).start()
    _models.update((model.name, model) for model in build_models(deployment))


def _prepare(name: str, request: InputRequest, its_id: str | None) -> InputRequest:
    request_id.set(its_id)
    try:
        _models[name].chain_for(request).run(request)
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
    return request
