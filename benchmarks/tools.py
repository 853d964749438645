"""What a grammar for tools that were never seen adds before the first token.

    python benchmarks/tools.py [MODEL]

The tools are left out of the prompt, so that only their grammar is timed: from the request to the
first token, less the same with no tools. Each figure is the median of five lists.
"""

import asyncio
import random
import sys
import time
from statistics import median
from typing import Any

from tool_lists import made_up_tools, wide_tool

from tokenlane.deployment import Deployment, ModelConfig
from tokenlane.pipeline.request import Chat, InputRequest, Message, OutputOptions, Sampling
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.wiring import build_models

ROUNDS = 5


async def first_token(model: ServedModel, tools: list[dict[str, Any]]) -> float:
    chat = Chat(messages=[Message(role="user", content="Hello")])
    output, sampling = OutputOptions(tools=tools), Sampling(max_tokens=1)
    started = time.perf_counter()
    reply = await model.generate([InputRequest(payload=chat, output=output, sampling=sampling)])
    async for _ in reply.events():
        pass
    return time.perf_counter() - started


async def measure(model: ServedModel) -> None:
    rng = random.Random(0)
    plain = median([await first_token(model, []) for _ in range(ROUNDS)])
    print(f"With no tools: {plain:.3f} s. Added by:")
    for count in (1, 4, 20, 50, 200, 1000):
        line = f"{count:5} tools"
        for strict in (False, True):
            new, changed = [], []
            for _ in range(ROUNDS):
                tools = made_up_tools(count + 1, rng)
                for tool in tools:
                    tool["function"]["strict"] = strict
                new.append(await first_token(model, tools[:-1]) - plain)
                changed.append(await first_token(model, tools[1:]) - plain)
            line += f"   {'strict' if strict else 'plain'}: {median(new):.3f} s"
            line += f", one replaced {median(changed):.3f} s"
        print(line, flush=True)
    for count in (4, 8, 10, 20, 50, 100):
        times = [await first_token(model, [wide_tool(count, rng)]) for _ in range(ROUNDS)]
        print(f"One tool of {count:3} parameters: {median(times) - plain:.3f} s", flush=True)


async def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    (model,) = build_models(Deployment(models=[ModelConfig(source=source, name=source)]))
    try:
        await model.executor.start()
        await measure(model)
    finally:
        await model.executor.stop()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
