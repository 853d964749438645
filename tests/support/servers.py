"""Servers on loopback: the real command, or the application in a thread."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
import msgspec
import pytest
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from tokenlane.apis.app import create_app
from tokenlane.apis.http.server import HttpServer
from tokenlane.apis.settings import ApiSettings
from tokenlane.deployment import StoreConfig
from tokenlane.wiring import introduce, open_store

COMMAND = [sys.executable, "-m", "tokenlane"]


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None
    log: str = ""
    executor: Any = None
    app: Any = None

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120)

    @cached_property
    def client(self):
        import openai  # The checks for a GPU machine do without it.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def close(self):
        if "client" in vars(self):
            self.client.close()
        self.http.close()


def missing(program):
    (pytest.fail if os.environ.get("TOKENLANE_TEST_PROGRAMS") else pytest.skip)(
        f"{program} is not installed"
    )


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


@contextmanager
def launched(folder, *arguments, command=COMMAND, path=None, port=0, **environment):
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "serve", *arguments, "--port", str(port)],
            stderr=output,
            cwd=folder,
            env=os.environ
            | {"XDG_DATA_HOME": str(folder), "PYTHONPATH": str(path or Path(__file__).parents[1])}
            | environment,
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"ready at (\S+)/v1", log.read_text())

    try:
        server = Server(wait_for(address, 900)[1], process, log.read_text())
        yield server
        server.close()
    finally:
        process.terminate()
        process.wait(30)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextmanager
def in_thread(*models, store=None, start=False, port=0, **settings):
    """With `start`, the first model's executor is started and stopped too."""

    async def serve():
        executor = models[0].executor
        try:
            if start:
                await executor.start()
            await running.serve([listener])
        finally:
            if start:
                await executor.stop()

    models = introduce(models)
    folder = tempfile.TemporaryDirectory()
    opened = open_store(StoreConfig(**{"url": f"sqlite:///{folder.name}/store.db"} | (store or {})))
    running = HttpServer(
        create_app(models, opened, msgspec.convert({"drain_seconds": 0.5} | settings, ApiSettings))
    )
    with socket.create_server(("127.0.0.1", port)) as listener, ExitStack() as plugins:
        for model in models:
            plugins.enter_context(model.plugins_started())
        thread = threading.Thread(target=lambda: uvloop.run(serve()))
        server = Server(
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            executor=models[0].executor,
            app=running.config.app,
        )
        thread.start()
        try:
            wait_for(lambda: running.started or not thread.is_alive())
            assert running.started
            yield server
        finally:
            server.close()
            running.should_exit = True
            thread.join()
            opened.close()
            folder.cleanup()


def metric(server, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"tokenlane:{name}"]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())
