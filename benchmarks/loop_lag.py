"""Runs each stated limit at its edge, and watches how late the server's event loop gets.

    python benchmarks/loop_lag.py                   # every case, on each kind of server
    python benchmarks/loop_lag.py 'echo*' --on plain --stacks
    python benchmarks/loop_lag.py --list

`wall` is the longest gap between two ticks of the loop, and must stay under 250 ms. `cpu` is the
most CPU time that the server's process used in one gap: on a busy machine, a high `wall` beside
a low `cpu` is the machine's doing. `gc` is the longest pass of Python's collector.
`--stacks` shows where each thread was during a stall. It reads them unlocked, and so may crash.
"""

import argparse
import asyncio
import faulthandler
import gc
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import aiohttp
import loop_lag_flows  # noqa: F401 (It adds its cases.)
import loop_lag_requests  # noqa: F401
import msgspec
import numpy as np
import psutil
from loop_lag_cases import CASES, EMBEDDING_SIZE, Client
from servers import mebibytes, running

from tokenlane import (
    Capabilities,
    EncodingRequest,
    GenerationRequest,
    Logprobs,
    Middleware,
    Options,
    Step,
    Token,
)
from tokenlane.engine.local.packed_steps import PackedStep
from tokenlane.pipeline.audio.window import Window, WindowExecutor, WindowTokens
from tokenlane.testing import ScriptedExecutor

MOST_SECONDS = 0.25
TICK_SECONDS = 0.005
STACKS_SECONDS = 0.15  # of CPU time
SOURCES = {
    "m": "HuggingFaceTB/SmolLM3-3B",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "speech": "openai/whisper-tiny",
}
SERVERS = ("plain", "middleware", "inspector", "pool")


class Flood(ScriptedExecutor, WindowExecutor):
    """An engine that is always ahead: each step is ready, and is decoded as a real one's is."""

    class Settings(Options, frozen=True):
        folder: str | None = None  # for what the watch of the loop finds
        stacks: bool = False

    options_type = Settings

    @property
    def capabilities(self) -> Capabilities:
        able = {"grammars": True, "images": True, "prompt_logprobs": True}
        length = self.model.context_length
        return Capabilities(context_length=length, embedding_size=EMBEDDING_SIZE, **able)

    async def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._words = self.model.tokenizer.encode(" one more word", add_special_tokens=False).ids
        if self.options.folder:
            self._watch = asyncio.create_task(watch(Path(self.options.folder), self.options.stacks))

    async def submit(self, request: GenerationRequest) -> "Steps":
        return Steps(request, self._words)

    async def encode(self, requests: Sequence[EncodingRequest]) -> list[bytes]:
        return [np.random.rand(EMBEDDING_SIZE).astype(np.float32).tobytes()] * len(requests)

    async def transcribe(self, window: Window) -> WindowTokens:
        ids = np.random.randint(1000, 9000, 100).tolist()
        return WindowTokens(
            token_ids=ids,
            logprobs=[-0.1] * len(ids),
            times=np.linspace(0, window.seconds, len(ids) + 1).tolist(),
            complete=True,
            language="en",
            no_speech_prob=0,
            prompt_tokens=4,
        )


class Steps:
    def __init__(self, request: GenerationRequest, words: list[int]) -> None:
        self._request, self._words, self._count = request, words, 0

    async def next(self) -> Step:
        request, self._count = self._request, self._count + 1
        prompt = None
        if self._count == 1 and request.prompt_logprobs is not None:
            prompt = (self._scored(0, request.prompt_logprobs),) * len(request.token_ids)
        word = self._words[self._count % len(self._words)]
        token = Token(word)
        if request.logprobs is not None:
            token = msgspec.msgpack.decode(self._scored(word, request.logprobs), type=Token)
        reason = "length" if self._count >= request.max_tokens else None
        step = PackedStep((token,) if request.max_tokens else (), reason, 0, prompt)
        return await step.unpacked()

    def _scored(self, token: int, alternatives: int) -> msgspec.Raw:
        others = self._request.label_token_ids or range(2000, 2000 + alternatives)
        scores = Logprobs(-0.123456789, 1, tuple((other, -other / 777) for other in others))
        return msgspec.Raw(msgspec.msgpack.encode(Token(token, scores)))

    def close(self) -> None:
        pass


class PassOn(Middleware):
    async def run(self, request, generate):
        async for event in generate(request):
            yield event


async def watch(folder: Path, stacks: bool) -> None:
    """Runs in the server. The benchmark reads the maxima, and sets them back."""
    most, began = np.memmap(folder / "lag", np.float64), 0.0

    def time_collection(phase: str, _: object) -> None:
        nonlocal began
        if phase == "stop":
            most[2] = max(most[2], time.thread_time() - began)
        began = time.thread_time()

    gc.callbacks.append(time_collection)
    with (folder / "stacks").open("a") as file:
        faulthandler.register(signal.SIGPROF, file)  # Its handler needs no GIL.
        wall, cpu = time.perf_counter(), time.process_time()
        while True:
            if stacks:
                signal.setitimer(signal.ITIMER_PROF, STACKS_SECONDS, STACKS_SECONDS)
            await asyncio.sleep(TICK_SECONDS)
            before, (wall, cpu) = (wall, cpu), (time.perf_counter(), time.process_time())
            most[0] = max(most[0], wall - before[0] - TICK_SECONDS)
            most[1] = max(most[1], cpu - before[1])


def deployment(kind: str, names: set[str], folder: Path, stacks: bool) -> dict:
    models = [
        {"name": name, "source": source, "executor": {"kind": "loop_lag:Flood"}}
        for name, source in SOURCES.items()
        if name in {"m", *names}
    ]
    models[0]["executor"] |= {"folder": str(folder), "stacks": stacks}
    if kind == "middleware":
        models[0]["middleware"] = ["loop_lag:PassOn"]
    if "real" in names:
        executor = {"threads": 1, "kv_cache_memory": "512MiB"}
        models.append(
            {"name": "real", "source": "HuggingFaceTB/SmolLM2-135M-Instruct", "executor": executor}
        )
    return {
        "server": {"inspect": True, "inspect_requests": 50 if kind == "inspector" else 0},
        "store": {"url": "sqlite:///store.db"},
        "preprocess": {"workers": int(kind == "pool")},
        "models": models,
    }


async def run_case(name: str, url: str, server: psutil.Process, folder: Path) -> bool:
    most, began = np.memmap(folder / "lag", np.float64), time.monotonic()
    most[:] = 0
    os.truncate(folder / "stacks", 0)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak of memory
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        await CASES[name].run(client := Client(session))
    seconds = time.monotonic() - began
    while server.cpu_percent(0.2) > 20:  # The inspector and the collector work afterwards.
        pass
    wall, cpu, collection = most
    failed = wall > MOST_SECONDS or client.faults
    print(
        f"{name:34} wall {wall * 1e3:5.0f} ms  cpu {cpu * 1e3:5.0f} ms  "
        f"gc {collection * 1e3:4.0f} ms  {seconds:5.1f} s  "
        f"reply {client.received / 2**20:4.0f} MiB  peak {mebibytes('VmHWM', server):5.0f} MiB  "
        f"{'/'.join(map(str, sorted(client.statuses)))} {'FAILED' if failed else ''}",
        *client.faults[:1],
        (folder / "stacks").read_text(),
        flush=True,
    )
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of cases, with wildcards")
    parser.add_argument("--on", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--stacks", action="store_true")
    parser.add_argument("--list", action="store_true")
    options = parser.parse_args()
    chosen = [name for name in CASES if any(fnmatch(name, each) for each in options.patterns)]
    if options.list:
        print(*chosen, sep="\n")
        return
    passed = []
    for kind in options.on:
        names = [name for name in chosen if kind == "plain" or kind in CASES[name].servers]
        if not names:
            continue
        print(f"# {kind}", flush=True)
        with tempfile.TemporaryDirectory() as temporary:
            (folder := Path(temporary)).joinpath("lag").write_bytes(bytes(24))
            models = {CASES[name].model for name in names}
            file = folder / "deployment.yaml"
            file.write_text(json.dumps(deployment(kind, models, folder, options.stacks)))
            with running("-m", "tokenlane", "serve", "-c", str(file), "--port", "0") as server:
                time.sleep(0.5)
                passed += (asyncio.run(run_case(name, *server, folder)) for name in names)
    print(f"{sum(passed)} of {len(passed)} stayed under {MOST_SECONDS * 1e3:.0f} ms")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
