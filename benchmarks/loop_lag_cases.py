"""The cases of loop_lag.py: each takes one or more of the default limits to its edge."""

import asyncio
import base64
import io
import re
import wave
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import msgspec
import numpy as np
from PIL import Image

EMBEDDING_SIZE = 4096
CONTEXT = 65_000  # a little under the model's
BODY = (32 << 20) - 4096
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ENDED = re.compile(rb'"status":"(completed|incomplete)"')
ALL = ("middleware", "inspector")


class Client:
    """Reads each reply to its end. A 5xx is a fault, as is a status that was not expected."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session, self.received = session, 0
        self.statuses: set[int] = set()
        self.faults: list[str] = []

    async def ask(self, path: str, body: Any = None, expect: int = 200) -> bytes:
        """Gives the start of the reply."""
        if isinstance(body, dict):
            body = io.BytesIO(msgspec.json.encode({"model": "m"} | body))
        async with self.session.request("POST" if body else "GET", path, data=body) as reply:
            start = last = b""
            async for last in reply.content.iter_any():
                start += last[: 4096 - len(start)]
                self.received += len(last)
        self.statuses.add(reply.status)
        if reply.status != expect or b'data: {"error"' in last or b"event: error" in last:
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


def post(name, path, body, servers=ALL, *, expect=200, model="m", streams=False, times=1) -> None:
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


# Long replies.
SCORED = {"logprobs": True, "top_logprobs": 20}
ECHO = {"prompt": [words(8000)] * 2, "echo": True, "n": 128, "max_tokens": 1}
LONG_ECHO = {"prompt": words(CONTEXT), "echo": True, "max_tokens": 1, "logprobs": 20}
post("echo", COMPLETIONS, lambda: ECHO, streams=True)
post("echo-ids", COMPLETIONS, lambda: ECHO | {"prompt": [ids(CONTEXT)]}, streams=True)
post("echo-logprobs", COMPLETIONS, lambda: ECHO | {"logprobs": 1}, streams=True)
post("echo-context", COMPLETIONS, lambda: LONG_ECHO, streams=True)
post(
    "prompt-logprobs",
    CHAT,
    lambda: {"messages": turns(1, words(CONTEXT - 500)), "max_tokens": 1, "prompt_logprobs": 20},
)
in_each_api("reply-context", lambda: {"max_tokens": CONTEXT - 500}, streams=True)
post(
    "logprobs-chat",
    CHAT,
    lambda: {"messages": turns(1), "max_tokens": CONTEXT - 500} | SCORED,
    streams=True,
)
post(
    "logprobs-completions",
    COMPLETIONS,
    lambda: {"prompt": "a", "max_tokens": CONTEXT, "logprobs": 20},
    streams=True,
)
SCORED_RESPONSE = {
    "input": "a",
    "max_output_tokens": CONTEXT - 500,
    "top_logprobs": 20,
    "include": ["message.output_text.logprobs"],
}
post("logprobs-responses", RESPONSES, lambda: SCORED_RESPONSE, streams=True)
post("n-chat", CHAT, lambda: {"messages": turns(1), "n": 128, "max_tokens": 1000}, streams=True)
post(
    "n-logprobs",
    CHAT,
    lambda: {"messages": turns(1), "n": 128, "max_tokens": 200} | SCORED,
    streams=True,
)
MANY = {"prompt": [words(500)] * 16, "n": 128, "max_tokens": 20}
post("inputs-choices", COMPLETIONS, lambda: MANY, streams=True)
post("inputs-prompts", COMPLETIONS, lambda: MANY | {"prompt": [words(2000)] * 2048, "n": 1})
post(
    "inputs-usage",
    COMPLETIONS,
    lambda: (
        MANY | {"max_tokens": 1, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    ),
)
post(
    "inputs-score",
    "/v1/score",
    lambda: {"query": "a", "items": ["b"] * 2048, "label_token_ids": ids(2048)},
)
VECTORS = {"input": [words(250)] * 2048}
post("inputs-embeddings", "/v1/embeddings", lambda: VECTORS, ("inspector", "pool"), model="embed")
post(
    "inputs-base64",
    "/v1/embeddings",
    lambda: {"input": [ids(250)] * 2048, "encoding_format": "base64"},
    (),
    model="embed",
)
post(
    "inputs-rerank",
    "/v1/rerank",
    lambda: {"query": "a", "documents": [words(3000)] * 2048, "truncate_prompt_tokens": -1},
    (),
    model="rerank",
)
post("real-echo", COMPLETIONS, lambda: ECHO, (), model="real")
post(
    "real-choices",
    COMPLETIONS,
    lambda: {"prompt": words(50), "n": 128, "max_tokens": 2, "echo": True, "logprobs": 20},
    (),
    model="real",
)

# Long requests.
POOLED = (*ALL, "pool")
in_each_api("body-text", lambda: {"messages": turns(1, words(BODY // 5))}, POOLED, expect=400)
in_each_api("body-unknown", lambda: {"unknown": "é" * (BODY // 2)})
in_each_api(
    "body-surrogates", lambda: {"unknown": msgspec.Raw(b'"%b"' % (b"\\ud83d" * (BODY // 6)))}, ()
)
in_each_api("values-lists", lambda: {"unknown": raw(b"[[[[[[[[[]]]]]]]]]", 199_000)}, POOLED)
in_each_api("values-keys", lambda: {"unknown": keys(1_990_000)}, POOLED)
in_each_api("values-template", lambda: {"chat_template_kwargs": {"a": raw(b'{"a":1}', 990_000)}})
in_each_api(
    "values-format", lambda: {"guided_choice": raw(b"1.234567e-12", 1_990_000)}, (), expect=400
)
post("values-choices", CHAT, lambda: {"messages": turns(5000), "n": 128, "max_tokens": 1})
post("values-prompt", COMPLETIONS, lambda: {"prompt": ids(1_990_000)}, expect=400)
post(
    "values-parts",
    CHAT,
    lambda: {"messages": turns(1, raw(b'{"type":"text","text":"a"}', 660_000))},
    POOLED,
    expect=400,
)
in_each_api("depth", lambda: {"unknown": raw(b"[" * 250 + b"]" * 250, 7900)}, ())
in_each_api("messages", lambda: {"messages": turns(10_000)}, POOLED)
in_each_api("tools", lambda: {"tools": tools(1024, 2)}, POOLED)
in_each_api("tools-large", lambda: {"tools": tools(1024, 600)}, expect=400)
STOPS = [f"{(' more word one' * 73)[:1020]}{i:04}" for i in range(256)]
in_each_api("stops", lambda: {"stop": STOPS, "max_tokens": 2000})
post(
    "stops-choices",
    COMPLETIONS,
    lambda: MANY | {"stop": [f"{i:03}{'x' * 1021}" for i in range(256)]},
)
in_each_api("listed-bias", lambda: {"logit_bias": {str(i): 1 for i in range(128_000)}})
in_each_api("listed-stops", lambda: {"stop_token_ids": ids(300_000)})
COUNTED = turns(1, words(1_040_000))
post(
    "counted-tokenize",
    "/tokenize",
    lambda: {"messages": COUNTED, "return_token_strs": True},
    POOLED,
)
post("counted-detokenize", "/detokenize", lambda: {"tokens": ids(1_990_000)}, ())
post("counted-explain", "/explain", lambda: {"messages": COUNTED}, ())
post("counted-explain-messages", "/explain", lambda: {"messages": turns(10_000, words(90))}, ())
post("counted-responses", f"{RESPONSES}/input_tokens", lambda: {"input": COUNTED}, ())
post("counted-anthropic", f"{MESSAGES}/count_tokens", lambda: {"messages": COUNTED}, ())
post(
    "truncation",
    RESPONSES,
    lambda: {"input": turns(10_000, words(500)), "truncation": "auto", "max_output_tokens": 16},
    (),
)
post(
    "inspect-generate",
    "/inspect/generate",
    lambda: {"messages": turns(1, words(30_000)), "max_tokens": 30_000},
    (),
)

# Many at once.
in_each_api("queue", lambda: {"max_tokens": 50}, streams=True, times=1000)
post("queue-long", CHAT, lambda: {"messages": turns(2000), "max_tokens": 1}, times=100)
post(
    "queue-bodies",
    CHAT,
    lambda: {"messages": turns(1), "max_tokens": 1, "unknown": raw(b'{"a":[]}', 200_000)},
    (),
    times=20,
)


@case("stored-logprobs")
async def stored_logprobs(client: Client) -> None:
    response = await client.create(RESPONSES, SCORED_RESPONSE | {"max_output_tokens": 30_000})
    await client.ask(f"{RESPONSES}/{response}")
    more = {"previous_response_id": response, "input": "a", "max_output_tokens": 16}
    await client.ask(RESPONSES, more)


@case("stored-messages")
async def stored_messages(client: Client) -> None:
    body = {"input": turns(10_000), "max_output_tokens": 16}
    response = await client.create(RESPONSES, body)
    await client.ask(f"{RESPONSES}/{response}/input_items?limit=100")
    await client.ask(f"{RESPONSES}/compact", {"previous_response_id": response})


@case("background")
async def background(client: Client) -> None:
    body = {"input": "a", "max_output_tokens": CONTEXT - 500, "background": True}
    await client.wait(path := f"{RESPONSES}/{await client.create(RESPONSES, body)}")
    await client.ask(f"{path}?stream=true")


@case("conversation")
async def conversation(client: Client) -> None:
    path = f"/v1/conversations/{(made := await client.create('/v1/conversations', {'items': []}))}"
    for _ in range(5):
        await client.ask(f"{path}/items", {"items": turns(20, words(250_000))})
    await client.ask(f"{path}/items?limit=100")
    await client.ask(RESPONSES, {"conversation": made, "input": "a"}, expect=400)


async def over_socket(client: Client, frames: list[dict]) -> None:
    async with client.session.ws_connect(RESPONSES, max_msg_size=0) as socket:
        for frame in frames:
            fields = {"type": "response.create", "model": "m", "store": False} | frame
            await socket.send_str(msgspec.json.encode(fields).decode())
        left = len(frames)
        while left:
            client.received += len(event := await socket.receive_str())
            if event.startswith(('{"type":"error"', '{"type":"response.failed"')):
                client.faults.append(event[:300])
                return
            left -= event.startswith('{"type":"response.incomplete"')


BRIEF = {"input": "a", "max_output_tokens": 50}


@case("socket-frame")
async def socket_frame(client: Client) -> None:
    await over_socket(client, [BRIEF | {"unknown": keys(1_990_000)}])


@case("socket-logprobs")
async def socket_logprobs(client: Client) -> None:
    await over_socket(client, [SCORED_RESPONSE | {"max_output_tokens": 30_000}])


@case("socket-lanes")
async def socket_lanes(client: Client) -> None:
    await over_socket(client, [BRIEF | {"stream_id": f"lane{i % 64}"} for i in range(250)])


@case("socket-many")
async def socket_many(client: Client) -> None:
    await asyncio.gather(*(over_socket(client, [BRIEF]) for _ in range(990)))


@case("file")
async def file(client: Client) -> None:
    made = await client.create("/v1/files", form(bytes(200 << 20), purpose="user_data"))
    await client.ask(f"/v1/files/{made}/content")


async def run_batch(client: Client, path: str, bodies: list[dict], *, whole: bool = True) -> None:
    lines = [
        {"custom_id": str(i), "method": "POST", "url": path, "body": {"model": "m"} | body}
        for i, body in enumerate(bodies)
    ]
    data = form(msgspec.json.Encoder().encode_lines(lines), purpose="batch")
    made = await client.create("/v1/files", data)
    body = {"input_file_id": made, "endpoint": path, "completion_window": "24h"}
    batch = f"/v1/batches/{await client.create('/v1/batches', body)}"
    if whole:
        await client.wait(batch)
    else:
        await asyncio.sleep(5)
        await client.ask(f"{batch}/cancel", {"reason": "enough"})


@case("batch-lines")
async def batch_lines(client: Client) -> None:
    bodies = [{"messages": turns(1), "max_tokens": 1}] * 50_000
    await run_batch(client, CHAT, bodies, whole=False)


@case("batch-long-line")
async def batch_long_line(client: Client) -> None:
    body = {"messages": turns(1), "max_tokens": 30_000, "unknown": keys(1_990_000)}
    await run_batch(client, CHAT, [body | SCORED])


@case("images", ("inspector", "pool"), "vision")
async def images(client: Client) -> None:
    parts = []
    for shade in range(4):
        Image.new("RGB", (8000, 8000), (shade, 0, 0)).save(picture := io.BytesIO(), "JPEG")
        data = base64.b64encode(picture.getvalue().ljust(5 << 20)).decode()
        parts.append({"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}})
    await client.ask(CHAT, {"model": "vision", "messages": turns(1, parts), "max_tokens": 1})


@case("audio", (), "speech")
async def audio(client: Client) -> None:
    bursts = np.random.randint(-9000, 9000, 8000) * (np.arange(8000) % 2000 < 1400)
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bursts.astype(np.int16).tobytes() * 7199)
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    await client.ask("/v1/audio/transcriptions", form(sound.getvalue(), model="speech", **fields))
