"""tokenlane batch"""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, closing
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

import uvloop
from msgspec.structs import replace
from tqdm import tqdm

from tokenlane.apis.app import create_app, widen_threads
from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.openai.batches.dispatch import Dispatcher
from tokenlane.apis.openai.batches.lines import Line, raw_lines, read_lines
from tokenlane.apis.openai.batches.ordered import OrderedOutput
from tokenlane.apis.openai.store.batch_lease import LineResult
from tokenlane.apis.openai.store.batch_schema import new_id
from tokenlane.commands.flags import deployment_of
from tokenlane.commands.start_up import gc_paused
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.running import RunningDeployment, Succession
from tokenlane.wiring import open_store


def run(options: Namespace) -> int:
    deployment = deployment_of(options)
    most = deployment.server.limits.body_bytes()
    with ExitStack() as resources:
        # It then ends as on Ctrl-C, with what has been answered written out.
        before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        resources.callback(signal.signal, signal.SIGTERM, before)
        # Both are opened first, so that a wrong path shows before minutes of loading.
        source = resources.enter_context(TemporaryFile())  # It is read twice, and may be a pipe.
        target = resources.enter_context(_open_files(options.input, options.output, source))
        try:
            numbers = [number for number, _ in raw_lines(source, most)]
        except RequestError as error:
            raise ConfigError(f"{options.input}: {error}") from None
        if not numbers:
            raise ConfigError(f"{options.input} has no requests")
        source.seek(0)
        scratch = f"sqlite:///{resources.enter_context(TemporaryDirectory())}/store.db"
        config = replace(deployment.store, url=deployment.store.url or scratch)
        store = resources.enter_context(closing(open_store(config)))
        with gc_paused():
            running = RunningDeployment(deployment, options.config, on_loopback=True)
        resources.callback((succession := Succession(running)).close)
        settings = replace(running.settings, log_requests=False, inspect_requests=0)
        app = create_app(running.models, store, settings, config.encryption_key)
        output = resources.enter_context(closing(OrderedOutput(target, numbers)))
        lines = read_lines(source, most, None)
        failed = uvloop.run(_answer(succession, app, lines, output, len(numbers)))
    _say(f"Wrote {len(numbers)} results to {options.output}; {failed} failed.")
    return int(options.strict and failed > 0)


def _open_files(source: Path, target: Path, copy: IO[bytes]) -> IO[bytes]:
    """Copies the input, and returns the output with what it holds still in it."""
    try:
        if target.is_file() and target.samefile(source):
            raise ConfigError(f"{target} is the input file, and would be overwritten")
        with source.open("rb") as given:
            copyfileobj(given, copy)
        copy.seek(0)
        return target.open("ab")
    except OSError as error:
        raise ConfigError(f"cannot open {error.filename}: {error.strerror}") from None


async def _answer(
    succession: Succession,
    app: AdmissionMiddleware,
    lines: Iterator[Line],
    output: OrderedOutput,
    total: int,
) -> int:
    """Returns how many failed."""
    failed = 0

    async def deliver(result: LineResult) -> None:
        nonlocal failed
        output.add(result.line, result.body)
        failed += result.failed
        progress.set_postfix(failed=failed, refresh=False)
        progress.update()

    widen_threads()
    async with AsyncExitStack() as running:
        running.push_async_callback(succession.stop_executors)
        await succession.start(app, _say)
        pause = 0.1 if sys.stderr.isatty() else 10
        progress = running.enter_context(tqdm(total=total, unit="request", mininterval=pause))
        concurrency = succession.current.settings.batch_concurrency
        await Dispatcher(app, "", new_id("batch_"), concurrency).run(lines, deliver)
    return failed


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
