"""What the cases of loop_lag.py are made of. Each takes some default limits to their edge."""

import asyncio
import io
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import msgspec

EMBEDDING_SIZE = 4096
CONTEXT = 65_000  # a little under the model's
BODY = (32 << 20) - 4096
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ENDED = re.compile(rb'"status":"(completed|incomplete)"')
REFUSED = (400,)
ALL = ("middleware", "inspector")
SCORED = {"logprobs": True, "top_logprobs": 20}
SCORED_RESPONSE = {
    "input": "a",
    "max_output_tokens": CONTEXT - 500,
    "top_logprobs": 20,
    "include": ["message.output_text.logprobs"],
}


class Client:
    """Reads each reply to its end. A 5xx is a fault, as is a status that was not expected."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session, self.received = session, 0
        self.statuses: set[int] = set()
        self.faults: list[str] = []

    async def ask(self, path: str, body: Any = None, expect: tuple[int, ...] = (200,)) -> bytes:
        """Gives the start of the reply."""
        if isinstance(body, dict):
            body = io.BytesIO(msgspec.json.encode({"model": "m"} | body))
        async with self.session.request("POST" if body else "GET", path, data=body) as reply:
            start = last = b""
            async for last in reply.content.iter_any():
                start += last[: 4096 - len(start)]
                self.received += len(last)
        self.statuses.add(reply.status)
        if reply.status not in expect or b'data: {"error"' in last or b"event: error" in last:
            self.faults.append(f"{path}: {last[-300:]}")
        return start

    async def create(self, path: str, body: Any) -> str:
        return (await self.ask(path, body)).partition(b'"id":"')[2].partition(b'"')[0].decode()

    async def wait(self, path: str) -> None:
        while not ENDED.search(start := await self.ask(path)):
            if self.faults or b'"status":"failed"' in start:
                self.faults.append(f"{path}: {start[:300]}")
                return
            await asyncio.sleep(0.5)


class Case(NamedTuple):
    run: Callable[[Client], Awaitable[Any]]
    servers: tuple[str, ...] = ()  # beside the plain one
    model: str = "m"


CASES: dict[str, Case] = {}


def case(name: str, servers: tuple[str, ...] = (), model: str = "m") -> Callable:
    return lambda run: CASES.setdefault(name, Case(run, servers, model)).run


def post(
    name, path, body, servers=ALL, *, expect=(200,), model="m", streams=False, times=1
) -> None:
    """`body` makes the request's fields. With `streams`, there is a streamed case too."""

    async def run(more: dict, client: Client) -> None:
        data = msgspec.json.encode({"model": model} | body() | more)
        await asyncio.gather(*(client.ask(path, io.BytesIO(data), expect) for _ in range(times)))

    CASES[name] = Case(partial(run, {}), servers, model)
    if streams:
        CASES[f"{name}-stream"] = Case(partial(run, {"stream": True}), servers, model)


def words(count: int) -> str:
    return " word" * count


def turns(count: int, content: Any = "a") -> list[dict]:
    roles = ("assistant", "user")
    return [{"role": roles[(count - i) % 2], "content": content} for i in range(count)]


def in_each_api(name, fields, servers=ALL, **options) -> None:
    """`fields` makes those of a Chat body."""

    def chat() -> dict:
        return {"messages": turns(1), "max_tokens": 1} | fields()

    def responses() -> dict:
        body = chat()
        tools = [{"type": "function", **x["function"]} for x in body.pop("tools", [])]
        return {"input": body.pop("messages"), "tools": tools} | body

    def messages() -> dict:
        body = chat()
        functions = [x["function"] for x in body.pop("tools", [])]
        tools = [{"name": x["name"], "input_schema": x["parameters"]} for x in functions]
        return body | {"tools": tools}

    for api, path, body in (
        ("chat", CHAT, chat),
        ("responses", RESPONSES, responses),
        ("anthropic", MESSAGES, messages),
    ):
        post(f"{name}-{api}", path, body, servers if api == "chat" else (), **options)


def tools(count: int, properties: int) -> list[dict]:
    schema = {
        "type": "object",
        "properties": {f"p{i}": {"type": "string"} for i in range(properties)},
    }
    functions = [{"name": f"tool_{i}", "parameters": schema} for i in range(count)]
    return [{"type": "function", "function": each} for each in functions]


def ids(count: int) -> list[int]:
    return [1000 + i % 100_000 for i in range(count)]


def raw(item: bytes, count: int) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % b",".join([item] * count))


def keys(count: int) -> msgspec.Raw:
    return msgspec.Raw(b"{%b}" % b",".join(b'"k%d":"a"' % i for i in range(count)))


def form(file: bytes, **fields: str) -> aiohttp.FormData:
    data = aiohttp.FormData(fields)
    data.add_field("file", io.BytesIO(file), filename="upload")
    return data
