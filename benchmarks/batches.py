"""A batch beside the same requests sent at once, beside live traffic, and at its size limits.

python benchmarks/batches.py [MODEL [speed|memory]]
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import openai
from loadgen import WORDS
from servers import mebibytes, serving

ROUTE = "/v1/completions"
REQUESTS, ROUNDS = 140, 3
SCRIPTED = {"kind": "tokenlane.testing:ScriptedExecutor"}


def bodies(seed: int, count: int) -> list[dict]:
    rng = random.Random(seed)
    fields = {"model": "m", "max_tokens": 12, "temperature": 1, "logit_bias": {"2": -100}}
    return [fields | {"prompt": " ".join(rng.choices(WORDS, k=32))} for _ in range(count)]


def as_line(number: int, body: dict) -> bytes:
    return json.dumps({"custom_id": str(number), "url": ROUTE, "body": body}).encode() + b"\n"


async def submit(client: openai.AsyncOpenAI, file: object) -> str:
    uploaded = await client.files.create(file=file, purpose="batch")
    return (
        await client.batches.create(
            input_file_id=uploaded.id, endpoint=ROUTE, completion_window="24h"
        )
    ).id


async def finish(client: openai.AsyncOpenAI, batch_id: str) -> openai.types.Batch:
    while (batch := await client.batches.retrieve(batch_id)).status not in (
        "completed",
        "cancelled",
    ):
        await asyncio.sleep(0.25)
    return batch


async def live(client: openai.AsyncOpenAI, seed: int) -> tuple[float, float]:
    """The medians of the time to the first token, and to the last."""
    times = []
    for body in bodies(seed, 9):
        began, stream = time.perf_counter(), await client.completions.create(**body, stream=True)
        arrivals = [time.perf_counter() - began async for _ in stream]
        times.append((arrivals[0], arrivals[-1]))
        await asyncio.sleep(0.5)
    first, last = map(statistics.median, zip(*times, strict=True))
    return first, last


async def speed(client: openai.AsyncOpenAI) -> None:
    await live(client, -1)
    for turn in range(ROUNDS):
        began = time.perf_counter()
        await asyncio.gather(*(client.completions.create(**x) for x in bodies(2 * turn, REQUESTS)))
        at_once, began = time.perf_counter() - began, time.perf_counter()
        file = b"".join(map(as_line, range(REQUESTS), bodies(2 * turn + 1, REQUESTS)))
        assert (
            await finish(client, await submit(client, file))
        ).request_counts.completed == REQUESTS
        print(f"throughput, batch over all at once: {at_once / (time.perf_counter() - began):.2f}")
    alone = await live(client, 100)
    batch_id = await submit(client, b"".join(map(as_line, range(5000), bodies(101, 5000))))
    await asyncio.sleep(3)
    for name, idle, busy in zip(("first", "last"), alone, await live(client, 102), strict=True):
        print(f"a live request's {name} token: {idle:.3f} s alone, {busy:.3f} s beside a batch")
    await client.batches.cancel(batch_id)


async def memory(client: openai.AsyncOpenAI, server: object) -> None:
    for count in (5000, 50_000):
        with tempfile.NamedTemporaryFile() as file:
            for number, body in enumerate(bodies(0, count)):
                file.write(as_line(number, body | {"user": "x" * 3680}))
            file.flush()
            began, size = time.perf_counter(), file.tell() / 1e6
            with Path(file.name).open("rb") as opened:
                batch = await finish(client, await submit(client, opened))
        assert batch.request_counts.completed == count
        seconds, peak = time.perf_counter() - began, mebibytes("VmHWM", server)
        print(f"{count} lines, {size:.0f} MB: {seconds:.0f} s, the server's peak {peak:.0f} MiB")


if __name__ == "__main__":
    model = {"source": next(iter(sys.argv[1:]), "HuggingFaceTB/SmolLM2-135M-Instruct"), "name": "m"}
    parts = sys.argv[2:] or ("speed", "memory")
    if "speed" in parts:
        with serving(model) as (url, _):
            asyncio.run(speed(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")))
    if "memory" in parts:
        tokenize = {"tokenize": {"cache_memory": "1MiB"}}  # so that it fills early
        model |= {"executor": SCRIPTED, "input": {"completion": ["raw_prompt", tokenize]}}
        with serving(model) as (url, process):
            asyncio.run(memory(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"), process))
