"""tokenlane serve"""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
from argparse import Namespace
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent

import uvloop

from tokenlane.apis.app import create_app
from tokenlane.apis.extensions.home import sample_request
from tokenlane.apis.http import collector
from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.http.inspection import is_loopback
from tokenlane.apis.http.server import HttpServer
from tokenlane.apis.observability.logs import configure_logging, stderr_has_room
from tokenlane.apis.observability.metrics import SHARED_FOLDER_VARIABLE
from tokenlane.apis.settings import ApiSettings
from tokenlane.commands.flags import deployment_of
from tokenlane.deployment import KEYS_VARIABLE, Deployment, as_successor
from tokenlane.engine.local.executor import LocalExecutor
from tokenlane.engine.local.process import WorkerProcess
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.reloading import Alone, Control
from tokenlane.running import RunningDeployment, Succession
from tokenlane.supervisor import Supervisor
from tokenlane.wiring import open_store

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_SWITCH_SECONDS = 0.001  # The loop waits this long for each busy thread, after each system call.


def run(options: Namespace) -> int:
    deployment = deployment_of(options)
    host, port = deployment.server.host, deployment.server.port
    # Bound first, so that a taken port shows before minutes of loading.
    with _bind(host, port) as listener:

        def reread(running: Deployment) -> Deployment:
            new, kept = as_successor(deployment_of(options), running)
            if kept:
                logger.warning("Only a restart can change %s", ", ".join(f"`{x}`" for x in kept))
            if warning := _unguarded(new, listener):
                logger.warning("The server is %s", warning)
            return new

        if warning := _unguarded(deployment, listener):
            _say(f"Warning: {warning}")
        _allow_many_connections()
        serve = partial(_run_server, options.config, listener)
        if deployment.server.workers == 1:
            serve(deployment, Alone(reread, _say))
        else:
            open_store(deployment.store).close()  # The servers then find it made and migrated.
            configure_logging(deployment.server)
            _say(f"Starting {deployment.server.workers} workers")
            with TemporaryDirectory(prefix="tokenlane-workers-") as folder:
                os.environ[SHARED_FOLDER_VARIABLE] = folder
                Supervisor(serve, deployment, reread, _say).run(deployment.server.workers)
            _say("Stopped.")
    return 0


def _unguarded(deployment: Deployment, listener: socket.socket) -> str | None:
    if deployment.server.api_keys or is_loopback(listener.getsockname()[0]):
        return None
    return (
        f"listening on {deployment.server.host} with no API key, so anyone who reaches it can use "
        f"it. Set --api-key, {KEYS_VARIABLE} or `server.api_keys`."
    )


def _run_server(
    file: Path | None, listener: socket.socket, deployment: Deployment, control: Control
) -> None:
    configure_logging(deployment.server)
    gc.disable()  # until all is imported and loaded: collecting takes a fifth of that time
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Started plugins are stopped.
    with ExitStack() as resources:
        store = resources.enter_context(closing(open_store(deployment.store)))
        # The first engine does its imports while this process does its own.
        local = any(entry.is_local for entry in deployment.models)
        spare = resources.enter_context(closing(WorkerProcess())) if local else None
        control.say(f"Reading {', '.join(entry.source for entry in deployment.models)}")
        on_loopback = is_loopback(listener.getsockname()[0])
        succession = Succession(RunningDeployment(deployment, file, on_loopback=on_loopback))
        resources.callback(succession.close)
        configure_logging(deployment.server)  # again, for the libraries imported since
        models, settings = succession.current.models, succession.current.settings
        for executor in [x.executor for x in models if isinstance(x.executor, LocalExecutor)][:1]:
            executor.spare_process = spare
        app = create_app(models, store, settings, deployment.store.encryption_key)
        greeting = _greeting(models[0], listener, settings)
        del models  # After a reload, nothing may keep them.
        uvloop.run(_serve(succession, app, listener, control, greeting))


def _allow_many_connections() -> None:
    """The usual 1,024 open files would run out before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = max(soft, 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536))
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _bind(host: str, port: int) -> socket.socket:
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"cannot listen on {host} port {port}: {cause}") from None
    return listener


async def _serve(
    succession: Succession,
    app: AdmissionMiddleware,
    listener: socket.socket,
    control: Control,
    greeting: str,
) -> None:
    # uvicorn takes these signals while it runs, and raises them again once it has drained.
    task = asyncio.current_task()
    assert task is not None

    def stop(*_: object) -> None:
        if not task.done():  # Afterwards its loop is closed.
            task.get_loop().call_soon_threadsafe(task.cancel)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        async with AsyncExitStack() as running:
            running.push_async_callback(succession.stop_executors)
            await succession.start(app, control.say)
            listener.listen(_BACKLOG)
            collector.start()
            sys.setswitchinterval(_SWITCH_SECONDS)
            running.push_async_callback(_cancel, asyncio.create_task(control.follow(succession)))
            control.ready(greeting)
            await HttpServer(app).serve([listener])
    except asyncio.CancelledError:
        control.say("Stopped.")


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _greeting(model: ServedModel, listener: socket.socket, settings: ApiSettings) -> str:
    host, port = listener.getsockname()[:2]
    origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    request = sample_request(model, origin, keyed=bool(settings.api_keys))
    inspector = f"\nSee what each step does to a request at {origin}/inspect"
    return f"Tokenlane is ready at {origin}/v1. Try:\n{indent(request, '  ')}" + (
        inspector if settings.inspect else ""
    )


def _say(message: str) -> None:
    if stderr_has_room():
        print(message, file=sys.stderr, flush=True)
