"""Everything to run on a GPU before relying on it. It installs and downloads nothing.

    python tools/check_gpu.py [PART ...] [--results FOLDER]

Where Tokenlane is not installed, it runs from the pack that `pack_offline.py` has made. Without a
GPU it is a rehearsal: the kernels are interpreted, the server uses the CPU, and no speed counts.
"""

import argparse
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACK = ROOT / ".offline" / f"python{sys.version_info.major}.{sys.version_info.minor}.tar.xz"
PART_SECONDS = 470
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--confcutdir=tests/gpu"]
REAL_MODEL, SERVER = "tests/gpu/test_real_model.py", "tests/gpu/test_server.py"


def parts(*, gpu: bool) -> dict[str, list[str]]:
    others = (REAL_MODEL, SERVER, "tests/gpu/test_compilation.py")
    kernels = [*PYTEST, "tests/gpu", *(f"--ignore={path}" for path in others)]
    if gpu:
        kernels += ["-m", ""]
    if find_spec("xdist"):  # On a GPU, compiling takes most of the time.
        kernels += ["-n", str(min(len(os.sched_getaffinity(0)), 12))]
    return {
        "kernels": kernels,
        "model": [*PYTEST, "-m", "", REAL_MODEL],
        "server": [*PYTEST, "-m", "", SERVER],
        "benchmark": ["benchmarks/gpu.py", *([] if gpu else ["--rehearse"])],
    }


def unpacked(folder: Path) -> dict[str, str]:
    """The variables that make Python use the pack, if there is one."""
    paths, variables = [ROOT / "src"], {}
    if PACK.is_file():
        with tarfile.open(PACK) as pack:
            pack.extractall(folder, filter="data")
        paths.append(folder / "site")
        variables = {"TOKENLANE_TEST_GPU_MODEL": str(folder / "model"), "HF_HUB_OFFLINE": "1"}
    elif not find_spec("tokenlane"):
        sys.exit(f"Tokenlane is not installed, and there is no {PACK}: run tools/pack_offline.py.")
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return variables | {"PYTHONPATH": os.pathsep.join([*map(str, paths), *inherited])}


def run(arguments: list[str], environment: dict[str, str], log: Path) -> str:
    """Shows its output as it comes, and writes it to `log`. Returns the verdict."""
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )

    def end() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    (timer := threading.Timer(PART_SECONDS, end)).start()
    started = time.monotonic()
    try:
        with log.open("wb", buffering=0) as file:
            while output := process.stdout.read1():
                file.write(output)
                os.write(sys.stdout.fileno(), output)
        status = process.wait()
    finally:
        timer.cancel()
        end()
    seconds = time.monotonic() - started
    failure = "RAN OUT OF TIME" if seconds >= PART_SECONDS else "FAILED"
    return f"{failure if status else 'passed'} in {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = list(parts(gpu=True))
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)}")
    parser.add_argument("--results", type=Path, default=ROOT / ".offline/results")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part `{unknown.pop()}`")
    arguments.results.mkdir(parents=True, exist_ok=True)
    import torch

    gpu = torch.cuda.is_available()
    verdicts = [] if gpu else ["There is no CUDA device, so this is only a rehearsal."]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | unpacked(Path(scratch))
        for name in arguments.parts or names:
            own = {} if gpu else {"TRITON_INTERPRET": "1"}
            own |= {"OMP_NUM_THREADS": "1"} if name == "kernels" else {}
            verdict = run(
                parts(gpu=gpu)[name], environment | own, arguments.results / f"{name}.log"
            )
            verdicts.append(f"{name}: {verdict}")
            (arguments.results / "summary.txt").write_text("\n".join(verdicts) + "\n")
    print(*verdicts, sep="\n")
    sys.exit(any("FAILED" in line or "OUT OF TIME" in line for line in verdicts))


if __name__ == "__main__":
    main()
