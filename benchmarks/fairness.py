"""One key floods a model with 16 prompts of `n: 128`, while another sends short requests.

    python benchmarks/fairness.py [MODEL]

Floods alone and floods beside the other key alternate, and each is timed to its end.
"""

import asyncio
import random
import re
import statistics
import sys
import time

import aiohttp
import uvloop
from loadgen import WORDS
from servers import serving

PROMPTS, CHOICES, TOKENS, ROUNDS = 16, 128, 8, 1
PAUSE_SECONDS = 2  # between the short requests


def body(rng: random.Random, prompts: int, n: int, tokens: int) -> dict:
    texts = [" ".join(rng.choices(WORDS, k=32)) for _ in range(prompts)]
    return {"prompt": texts, "n": n, "max_tokens": tokens, "ignore_eos": True}


async def counters(session: aiohttp.ClientSession) -> tuple[float, float]:
    """The engine's steps, and the tokens that it computed, of prompts and of replies."""
    text = await (await session.get("/metrics", headers={"x-api-key": "other"})).text()
    found = {k: float(v) for k, v in re.findall(r"^tokenlane:(\w+)_total\S* (\S+)", text, re.M)}
    prompts = found["prompt_tokens"] - found["prefix_cache_hits"]
    return found["engine_steps"], prompts + found["generation_tokens"]


async def first_token(session: aiohttp.ClientSession, rng: random.Random) -> float:
    began, short = time.perf_counter(), body(rng, 1, 1, 4) | {"stream": True}
    async with session.post("/v1/completions", json=short, headers={"x-api-key": "other"}) as reply:
        arrivals = [
            time.perf_counter() async for line in reply.content if line.startswith(b"data: {")
        ]
    return arrivals[0] - began


async def flood(
    session: aiohttp.ClientSession, rng: random.Random, *, disturbed: bool
) -> tuple[float, float, list[float]]:
    """Tokens a second, seconds a step, and the other key's waits."""

    async def send() -> None:
        flooding, headers = body(rng, PROMPTS, CHOICES, TOKENS), {"x-api-key": "flood"}
        await (await session.post("/v1/completions", json=flooding, headers=headers)).read()

    before, began, waits = await counters(session), time.perf_counter(), []
    sending = asyncio.create_task(send())
    while not (await asyncio.wait([sending], timeout=PAUSE_SECONDS * rng.uniform(0.5, 1.5)))[0]:
        waits += [await first_token(session, rng)] if disturbed else []
    seconds = time.perf_counter() - began
    steps, tokens = (now - then for now, then in zip(await counters(session), before, strict=True))
    return tokens / seconds, seconds / steps, waits


async def main(url: str) -> None:
    rng, timeout = random.Random(0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True) as session:
        await first_token(session, rng)
        for _ in range(ROUNDS):
            alone, step, _ = await flood(session, rng, disturbed=False)
            shared, _, waits = await flood(session, rng, disturbed=True)
            print(
                f"a step {step * 1000:.0f} ms; first token of {len(waits)} requests, in steps: "
                f"median {statistics.median(waits) / step:.1f}, worst {max(waits) / step:.1f}; "
                f"{alone:.0f} tokens/s alone, times {shared / alone:.3f} beside them"
            )


if __name__ == "__main__":
    model = {"source": next(iter(sys.argv[1:]), "HuggingFaceTB/SmolLM2-135M-Instruct")}
    with serving(model, api_keys=["flood", "other"]) as (address, _):
        uvloop.run(main(address))
