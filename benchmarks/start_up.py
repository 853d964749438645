"""Time until the server is ready, against a script that loads the model with transformers.

    python benchmarks/start_up.py HuggingFaceTB/SmolLM2-135M-Instruct

Also peak memory against what is held after a first request, and idle CPU use. For Linux.
"""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

SCRIPT = """import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
print("ready at -", file=sys.stderr, flush=True)"""


def start(*arguments: str) -> tuple[subprocess.Popen, str, float]:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True)
    for line in process.stderr:
        if ready := re.search(r"ready at (\S+?)\.? ?(Try:)?$", line):
            return process, ready[1], time.perf_counter() - began
    sys.exit(f"{arguments} did not start")


def mebibytes(processes: list[psutil.Process], key: str) -> int:
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return sum(int(re.search(rf"{key}:\s+(\d+)", status)[1]) for status in statuses) >> 10


def main(model: str, rounds: int = 3) -> None:
    ratios = []
    for _ in range(rounds):
        script, _, theirs = start("-c", SCRIPT, model)
        script.wait()
        server, url, ours = start("-m", "tokenlane", "serve", model, "--port", "0")
        try:
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(True)]
            peak = mebibytes(family, "VmHWM")
            body = {"prompt": "Hello", "max_tokens": 4}
            httpx.post(f"{url}/completions", json=body, timeout=120).raise_for_status()
            steady = mebibytes(family, "VmRSS")
            time.sleep(1)
            used = -sum(sum(each.cpu_times()[:2]) for each in family)
            time.sleep(3)
            used += sum(sum(each.cpu_times()[:2]) for each in family)
        finally:
            server.terminate()
            server.wait()
        ratios.append(ours / theirs)
        print(
            f"ready in {ours:.1f} s against {theirs:.1f} s; peak {peak} MiB, steady {steady} MiB "
            f"({peak / steady:.2f}×); idle {used / 3:.1%} of a core"
        )
    print(f"start-up takes {statistics.median(ratios):.2f} times as long")


if __name__ == "__main__":
    main(sys.argv[1])
