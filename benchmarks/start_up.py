"""Time until the server is ready, against a script that loads the model with transformers.

    python benchmarks/start_up.py HuggingFaceTB/SmolLM2-135M-Instruct

Also peak memory against what is held after a first request, and idle CPU use.
"""

import statistics
import sys
import time

import httpx
from servers import cpu_seconds, mebibytes, running, serving

SCRIPT = """import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
print("ready at http://0", file=sys.stderr, flush=True)
__import__("signal").pause()"""


def main(model: str, rounds: int = 3) -> None:
    ratios = []
    for _ in range(rounds):
        began = time.perf_counter()
        with running("-c", SCRIPT, model):
            theirs = time.perf_counter() - began
        began = time.perf_counter()
        with serving({"source": model}) as (url, server):
            ours, family = time.perf_counter() - began, [server, *server.children(recursive=True)]
            peak, body = mebibytes("VmHWM", *family), {"prompt": "Hello", "max_tokens": 4}
            httpx.post(f"{url}/v1/completions", json=body, timeout=120).raise_for_status()
            steady = mebibytes("VmRSS", *family)
            time.sleep(1)
            used = cpu_seconds(*family)
            time.sleep(3)
            idle = (cpu_seconds(*family) - used) / 3
        ratios.append(ours / theirs)
        print(
            f"ready in {ours:.1f} s against {theirs:.1f} s; peak {peak:.0f} MiB, steady "
            f"{steady:.0f} MiB ({peak / steady:.2f}×); idle {idle:.1%} of a core"
        )
    print(f"start-up takes {statistics.median(ratios):.2f} times as long")


if __name__ == "__main__":
    main(sys.argv[1])
