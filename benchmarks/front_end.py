"""What a front end costs an engine, and how much one of its cores carries.

    python benchmarks/front_end.py overhead http://127.0.0.1:8000 http://127.0.0.1:8080
    python benchmarks/front_end.py capacity HuggingFaceTB/SmolLM2-135M-Instruct

`overhead` takes Tokenlane and the llama-server behind it, and asks each in turn.
`capacity` starts a server in front of a paced stand-in for vLLM, and reads the server's CPU time.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web
from loadgen import WORDS

OVERHEAD_LOADS = {"1 stream": (1, 64), "8 streams": (8, 24)}  # streams, and tokens out of each
# Streams, requests in each, words in and tokens out.
CAPACITY_LOADS = {
    "tokens": (128, 1, 30, 500),
    "short requests": (16, 60, 30, 1),
    "long requests": (16, 20, 4000, 1),
}
TOKEN_SECONDS = 0.02  # Paced, so that each token is read and written alone, as with a real engine.


async def chat(session: aiohttp.ClientSession, url: str, words: int, tokens: int) -> int:
    body = {
        "messages": [{"role": "user", "content": " ".join(random.choices(WORDS, k=words))}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        stream = await response.text()
    if not (counts := re.findall(r'"completion_tokens": ?(\d+)', stream)):
        raise SystemExit(f"{url} answered {response.status}: {stream[-300:]}")
    return int(counts[-1])


def client() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4))


async def overhead(ours: str, engine: str, rounds: int) -> None:
    async def rate(url: str, streams: int, tokens: int) -> float:
        async with client() as session:
            start = time.perf_counter()
            counts = await asyncio.gather(*(chat(session, url, 16, tokens) for _ in range(streams)))
            return sum(counts) / (time.perf_counter() - start)

    for name, (streams, tokens) in OVERHEAD_LOADS.items():
        rates: dict[str, list[float]] = {ours: [], engine: []}
        for url in rates:
            await rate(url, streams, 2)
        for number in range(rounds):
            for url in list(rates)[:: 1 if number % 2 else -1]:
                rates[url].append(await rate(url, streams, tokens))
        ratios = [a / b for a, b in zip(rates[ours], rates[engine], strict=True)]
        through, direct = (statistics.median(each) for each in rates.values())
        print(
            f"{name}: {through:.1f} tokens/s through Tokenlane, {direct:.1f} directly; ratio "
            f"{statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"
        )


async def generate(request: web.Request) -> web.StreamResponse:
    count = (await request.json())["sampling_params"]["max_tokens"]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for number in range(1, count + 1):
        choice = {"index": 0, "token_ids": [random.randrange(300, 9000)], "logprobs": None}
        choice |= {"finish_reason": "length" if number == count else None, "stop_reason": None}
        frame = {"request_id": "generate-tokens-" + "0" * 32, "choices": [choice], "usage": None}
        await asyncio.sleep(TOKEN_SECONDS)
        await response.write(f"data: {json.dumps(frame)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


async def capacity(model: str) -> None:
    app = web.Application()
    app.router.add_post("/inference/v1/generate", generate)
    await (runner := web.AppRunner(app)).setup()
    await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
    executor = {"kind": "vllm", "url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    models = [{"source": model, "executor": executor}]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "deployment.yaml")
        file.write_text(json.dumps({"store": {"url": "sqlite:///store.db"}, "models": models}))
        command = (sys.executable, "-m", "tokenlane", "serve", "-c", file, "--port", "0")
        server = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
        try:
            log = ""
            while not (ready := re.search(r"ready at (\S+)/v1", log)):
                if not (line := await server.stderr.readline()):
                    raise SystemExit(log)
                log += line.decode()
            await measure(ready[1], psutil.Process(server.pid))
        finally:
            if server.returncode is None:
                server.terminate()
            await server.wait()
            await runner.cleanup()


async def measure(url: str, server: psutil.Process) -> None:
    async def stream(requests: int, words: int, tokens: int) -> int:
        return sum([await chat(session, url, words, tokens) for _ in range(requests)])

    async with client() as session:
        await stream(5, 30, 5)
        for name, (streams, *each) in CAPACITY_LOADS.items():
            before = sum(server.cpu_times()[:2])
            tokens = sum(await asyncio.gather(*(stream(*each) for _ in range(streams))))
            seconds = sum(server.cpu_times()[:2]) - before
            print(
                f"{name}: {tokens / seconds:,.0f} tokens/s for a core; "
                f"{seconds / (streams * each[0]) * 1e3:.2f} ms of CPU for a request"
            )
    print(f"memory: {server.memory_info().rss / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    modes = parser.add_subparsers(dest="mode", required=True)
    compared = modes.add_parser("overhead")
    compared.add_argument("tokenlane")
    compared.add_argument("engine")
    compared.add_argument("--rounds", type=int, default=10)
    modes.add_parser("capacity").add_argument("model")
    options = parser.parse_args()
    if options.mode == "overhead":
        uvloop.run(overhead(options.tokenlane, options.engine, options.rounds))
    else:
        uvloop.run(capacity(options.model))


if __name__ == "__main__":
    main()
