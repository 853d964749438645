"""The workloads, and a load client for any OpenAI-compatible streaming chat endpoint.

Token counts come from the server's `usage`. Every round uses fresh prompts, so a prefix
cache helps only in `agent`. Rates and counts are medians over the rounds; latency
percentiles pool all rounds (nearest rank: with under 100 samples p99 is the maximum).

    out_tok_s     output tokens / wall time of the round, prefill included
    prompt_tok_s  prompt tokens / wall time of the round
    ttft          request sent -> first chunk with text (or with a finish reason)
    itl           gap between text chunks; equals inter-token time if tokens_per_chunk is 1
"""

from __future__ import annotations

import asyncio
import json
import math
import random
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

# Common words, one token each in most vocabularies, so that words ~ tokens.
WORDS = """time year people way day man thing woman life child world school state family
student group country problem hand part place case week company system program question work
night point home water room mother area money story fact month book eye job word business
side head house service friend father power hour game line end member law car city name team
minute idea body back parent face level office door health person art war history party
result change morning reason girl moment air teacher force river tree stone""".split()  # noqa: SIM905
TEMPLATE_TOKENS = 27  # chat markup plus the fixed instruction, measured on SmolLM2

SCHEMA: Json = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 24},
        "role": {"enum": ["student", "teacher", "parent"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "role", "active"],
    "additionalProperties": False,
}


@dataclass(frozen=True, slots=True)
class Workload:
    streams: int
    prompt_tokens: int
    max_tokens: int
    shared_prefix: bool = False  # time a second turn that extends an untimed first one
    schema: bool = False
    edit: bool = False  # the model returns a given text with a small change


WORKLOADS = {
    "single": Workload(1, 64, 128),
    "batch16": Workload(16, 128, 64),
    "prefill": Workload(1, 1500, 1),
    "agent": Workload(1, 1500, 8, shared_prefix=True),
    "json8": Workload(8, 64, 96, schema=True),
    "edit": Workload(1, 200, 160, edit=True),
}
WARM_UP = Workload(2, 40, 4)


class ServerError(Exception):
    """The server refused a request or broke the protocol."""


@dataclass(slots=True)
class Reply:
    sent: float
    chunk_times: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Round:
    replies: Sequence[Reply]
    seconds: float


async def body_lines(reader: asyncio.StreamReader, chunked: bool) -> AsyncIterator[bytes]:
    """Yield the lines of an HTTP/1.1 response body."""
    pending = b""
    while True:
        if chunked:
            size = int((await reader.readline()).split(b";")[0], 16)
            data = (await reader.readexactly(size + 2))[:-2] if size else b""
        else:
            data = await reader.read(65536)
        if not data:
            yield pending
            return
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            yield line


@dataclass(frozen=True, slots=True)
class Client:
    url: str
    defaults: Json
    fixed_length: Json  # request fields that make the server run to max_tokens

    async def chat(self, messages: list[Json], options: Json) -> Reply:
        url = urlsplit(self.url)
        body = json.dumps({**self.defaults, **options, "messages": messages}).encode()
        head = (
            f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        reader, writer = await asyncio.open_connection(url.hostname, url.port or 80)
        try:
            reply = Reply(sent=time.perf_counter())
            writer.write(head.encode() + body)
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            if (status := headers.split()[1].decode()) != "200":
                raise ServerError(f"HTTP {status}: {await reader.read(300)!r}")
            async for line in body_lines(reader, b"transfer-encoding: chunked" in headers):
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    record(reply, json.loads(data))
        finally:
            writer.close()
        if not reply.output_tokens or not reply.chunk_times:
            raise ServerError("the stream ended without output or without usage")
        return reply


def record(reply: Reply, event: Json) -> None:
    if "error" in event:
        raise ServerError(str(event["error"]))
    if usage := event.get("usage"):
        reply.prompt_tokens = usage["prompt_tokens"]
        reply.output_tokens = usage["completion_tokens"]
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        text = delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        if text or (choice.get("finish_reason") and not reply.chunk_times):
            reply.chunk_times.append(time.perf_counter())
            reply.text += text or ""


def edit_task(rng: random.Random) -> str:
    a, b, c, d, old, new = rng.sample(WORDS, 6)
    return f"""Rename the function `load_{old}` to `load_{new}`. Return the whole code.

```python
def load_{old}(path, {a}_limit={rng.randrange(10, 99)}):
    with open(path, encoding="utf-8") as file:
        rows = [line.strip().split(",") for line in file if line.strip()]
    {b}_totals = {{}}
    for {b}, {c}, amount in rows[:{a}_limit]:
        if not amount.isdigit():
            raise ValueError("The amount of every {c} must be a whole number")
        {b}_totals[{b}] = {b}_totals.get({b}, 0) + int(amount)
    best_{d} = max({b}_totals, key={b}_totals.get, default=None)
    print("Read", len(rows), "rows, and the best {d} is", best_{d})
    return sorted({b}_totals.items(), reverse=True)
```"""


def conversation(rng: random.Random, load: Workload) -> list[Json]:
    """The random words go first, so that distinct prompts share only the chat markup."""
    if load.edit:
        return [{"role": "user", "content": edit_task(rng)}]
    words = " ".join(rng.choices(WORDS, k=load.prompt_tokens - TEMPLATE_TOKENS))
    task = (
        "Invent one person and describe that person as a JSON object."
        if load.schema
        else "Write a very long story, in ten chapters, about a dragon."
    )
    return [{"role": "system", "content": words}, {"role": "user", "content": task}]


async def run_round(client: Client, rng: random.Random, load: Workload) -> Round:
    options: Json = {"max_tokens": load.max_tokens}
    if load.schema:
        spec = {"name": "person", "strict": True, "schema": SCHEMA}
        options["response_format"] = {"type": "json_schema", "json_schema": spec}
    else:
        options |= client.fixed_length
    chats = [conversation(rng, load) for _ in range(load.streams)]
    if load.shared_prefix:
        for chat in chats:
            first = await client.chat(chat, options)
            chat.append({"role": "assistant", "content": first.text})
            chat.append({"role": "user", "content": "Now tell me what happened on the next day."})
    start = time.perf_counter()
    replies = await asyncio.gather(*(client.chat(chat, options) for chat in chats))
    return Round(replies, time.perf_counter() - start)


def has_schema_keys(text: str) -> bool:
    try:
        value = json.loads(text)
    except ValueError:
        return False
    return isinstance(value, dict) and set(value) == set(SCHEMA["required"])


def percentile_ms(seconds: Sequence[float], fraction: float) -> float | None:
    if not seconds:
        return None
    return round(sorted(seconds)[math.ceil(fraction * len(seconds)) - 1] * 1e3, 1)


def summarize(load: Workload, rounds: Sequence[Round]) -> Json:
    replies = [reply for round_ in rounds for reply in round_.replies]
    ttft = [r.chunk_times[0] - r.sent for r in replies]
    itl = [b - a for r in replies for a, b in pairwise(r.chunk_times)]
    out_rates = [sum(r.output_tokens for r in x.replies) / x.seconds for x in rounds]
    in_rates = [sum(r.prompt_tokens for r in x.replies) / x.seconds for x in rounds]
    chunks = sum(len(r.chunk_times) for r in replies)
    summary: Json = {
        "out_tok_s": round(statistics.median(out_rates), 1),
        "out_tok_s_rounds": [round(rate, 1) for rate in out_rates],
        "prompt_tok_s": round(statistics.median(in_rates), 1),
        "ttft_p50_ms": percentile_ms(ttft, 0.5),
        "ttft_p99_ms": percentile_ms(ttft, 0.99),
        "itl_p50_ms": percentile_ms(itl, 0.5),
        "itl_p99_ms": percentile_ms(itl, 0.99),
        "prompt_tokens": statistics.median(r.prompt_tokens for r in replies),
        "output_tokens": statistics.median(r.output_tokens for r in replies),
        "tokens_per_chunk": round(sum(r.output_tokens for r in replies) / chunks, 2),
        "requests": len(replies),
    }
    if load.schema:
        summary["json_ok"] = sum(has_schema_keys(r.text) for r in replies)
    else:
        summary["stopped_early"] = sum(r.output_tokens < load.max_tokens for r in replies)
    return summary
