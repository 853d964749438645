"""The server's own cost, with a scripted executor.

    python benchmarks/pipeline_cost.py tokens   # CPU per streamed token, against bare Litestar
    python benchmarks/pipeline_cost.py middleware   # the same, with one that passes all on
    python benchmarks/pipeline_cost.py growth   # time and memory as a request grows tenfold

Each reply reasons, answers and calls a tool, with stop strings set.
"""

import asyncio
import json
import random
import socket
import statistics
import sys
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import aiohttp
import uvicorn
import uvloop
from input_chain import agent_request
from litestar import Litestar, post
from litestar.response import Stream
from loadgen import WORDS
from servers import cpu_seconds, mebibytes, running, serving

from tokenlane import GenerationRequest, Middleware, Step, Token
from tokenlane.testing import ScriptedExecutor

MODEL = {
    "source": "HuggingFaceTB/SmolLM3-3B",
    "executor": {"kind": "pipeline_cost:Talker"},
}
TOOL = {"type": "function", "function": {"name": "tool_0", "parameters": {"type": "object"}}}
STEP_SECONDS = 0.005
# Streams, tokens each, and rounds.
LOADS = ((10, 1000, 15), (10, 10_000, 3), (1000, 1000, 1))
PACED_LOADS = ((1, 500, 12), (16, 300, 12), (128, 200, 8))
CHUNK = b"data: " + b"x" * 200 + b"\n\n"


class Talker(ScriptedExecutor):
    """A third of `max_tokens` each for reasoning, content and a call's argument."""

    async def submit(self, request: GenerationRequest) -> "Steps":
        if not hasattr(self, "steps"):
            self.steps = {}
        if (count := request.max_tokens) not in self.steps:
            words = " ".join(random.choices(WORDS, k=(count - 30) // 3))
            call = json.dumps({"name": "tool_0", "arguments": {"query": words}})
            text = f"<think>\n{words}\n</think>\n{words}\n<tool_call>\n{call}\n</tool_call>"
            ids = self.model.tokenizer.encode(text, add_special_tokens=False).ids
            end = Step((Token(min(self.model.end_token_ids)),), "stop")
            self.steps[count] = [*(Step((Token(each),)) for each in ids), end]
        return Steps(self.steps[count])


class Steps:
    def __init__(self, steps: list[Step]) -> None:
        self._steps, self.wait = iter(steps), partial(asyncio.sleep, 0)

    async def next(self) -> Step:
        await self.wait()
        return next(self._steps)

    def close(self) -> None:
        pass


class PacedTalker(Talker):
    """Like an engine, it gives all streams a token at once, and then nothing for a while."""

    async def submit(self, request: GenerationRequest) -> Steps:
        steps = await super().submit(request)
        steps.wait = self.next_step
        return steps

    async def next_step(self) -> None:
        if not getattr(self, "step", None) or self.step.is_set():
            self.step = asyncio.Event()
            asyncio.get_running_loop().call_later(STEP_SECONDS, self.step.set)
        await self.step.wait()


class PassOn(Middleware):
    async def run(self, request, generate):
        async for event in generate(request):
            yield event


class InlinePassOn(PassOn):
    inline = True


def serve_bare() -> None:
    @post("/v1/chat/completions", status_code=200)
    async def chunks(data: dict) -> Stream:
        async def stream() -> AsyncIterator[bytes]:
            for _ in range(data["max_tokens"]):
                await asyncio.sleep(0)
                yield CHUNK

        return Stream(stream(), media_type="text/event-stream")

    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(f"ready at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(Litestar([chunks]), log_level="error")).run([listener])


async def cost(server: tuple, bodies: list[dict]) -> float:
    """The server's CPU seconds for these, all at once."""
    url, process = server

    async def one(body: dict) -> None:
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            stream = await response.read()
        if response.status != 200 or b'"error"' in stream[-500:]:
            sys.exit(stream[-500:].decode())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = cpu_seconds(process)
        await asyncio.gather(*map(one, bodies))
        return cpu_seconds(process) - before


async def per_token(ours: tuple, other: tuple, labels: str, loads: tuple = LOADS) -> None:
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL], "stream": True}
    body["stop"] = ["\nUser:", "END", " the end."]
    print(f"| Streams | Tokens each | {labels} | Ratio |\n|---|---|---|---|---|")
    for each in (ours, other):
        await cost(each, [body | {"max_tokens": 100}])
    for streams, tokens, rounds in loads:
        bodies = [body | {"max_tokens": tokens}] * streams
        pairs = [[await cost(each, bodies) for each in (ours, other)] for _ in range(rounds)]
        a, b = (statistics.mean(x) * 1e6 / streams / tokens for x in zip(*pairs, strict=True))
        print(f"| {streams} | {tokens} | {a:.1f} | {b:.1f} | {a / b:.2f}× |", flush=True)


async def against_bare() -> None:
    with serving(MODEL) as ours, running(__file__, "bare") as bare:
        await per_token(ours, bare, "Tokenlane, µs | Bare, µs")


async def with_middleware() -> None:
    for executor, loads in (("Talker", ((10, 1000, 40),)), ("PacedTalker", PACED_LOADS)):
        model = MODEL | {"executor": {"kind": f"pipeline_cost:{executor}"}}
        print(f"\n{executor}")
        for middleware in ("PassOn", "InlinePassOn"):
            wrapped = model | {"middleware": [f"pipeline_cost:{middleware}"]}
            with serving(wrapped) as ours, serving(model) as plain:
                await per_token(ours, plain, f"{middleware}, µs | Without, µs", loads)


async def growth() -> None:
    usual = {"messages": 100, "tools": 20, "tokens": 1000}
    print("| Ten times the | CPU, ms | Ratio | Peak memory added, MiB |\n|---|---|---|---|")
    with serving(MODEL) as server:

        async def measure(messages: int, tools: int, tokens: int) -> tuple[float, float]:
            Path(f"/proc/{server[1].pid}/clear_refs").write_text("5")  # forgets the peak
            before, seconds = mebibytes("VmRSS", server[1]), 0.0
            for _ in range(10):  # all new, so that no cache helps
                body = agent_request(random.Random(), 20, messages, tools)
                seconds += await cost(server, [body | {"max_tokens": tokens, "stream": True}])
            return seconds * 100, mebibytes("VmHWM", server[1]) - before

        await measure(**usual)
        base, memory = await measure(**usual)
        print(f"| (usual: {usual}) | {base:.0f} | | {memory:.0f} |")
        for name, amount in usual.items():
            milliseconds, memory = await measure(**usual | {name: 10 * amount})
            print(f"| {name} | {milliseconds:.0f} | {milliseconds / base:.1f}× | {memory:.0f} |")


if __name__ == "__main__":
    if sys.argv[1] == "bare":
        serve_bare()
    else:
        uvloop.run(
            {"tokens": against_bare, "middleware": with_middleware, "growth": growth}[sys.argv[1]]()
        )
