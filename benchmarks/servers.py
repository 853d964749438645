"""Starting a server for a benchmark."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def running(*arguments: str, log_file: Path | None = None) -> Iterator[tuple[str, psutil.Process]]:
    """A Python command that says `ready at URL`. It can import the modules of this folder."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    with log_file.open("w") if log_file else tempfile.NamedTemporaryFile("w+") as log:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        process = subprocess.Popen([sys.executable, *arguments], stderr=log, env=environment)
        try:
            while not (
                ready := re.search(r"ready at (http://[\d.:]+)", Path(log.name).read_text())
            ):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.02)
            yield ready[1], psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


@contextmanager
def serving(model: dict, **server: object) -> Iterator[tuple[str, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder:
        deployment = {"server": server, "store": {"url": "sqlite:///store.db"}, "models": [model]}
        (file := Path(folder, "deployment.yaml")).write_text(json.dumps(deployment))
        with running("-m", "tokenlane", "serve", "-c", str(file), "--port", "0") as server:
            yield server


def cpu_seconds(*processes: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def mebibytes(key: str, *processes: psutil.Process) -> float:
    """`VmRSS` now, or `VmHWM` at the peak. For Linux."""
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return sum(int(re.search(rf"{key}:\s+(\d+)", status)[1]) for status in statuses) / 1024
