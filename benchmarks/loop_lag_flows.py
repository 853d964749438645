"""The cases of loop_lag.py that take several requests, a socket or an upload."""

import asyncio
import base64
import io
import wave

import msgspec
import numpy as np
from loop_lag_cases import (
    CHAT,
    CONTEXT,
    REFUSED,
    RESPONSES,
    SCORED,
    SCORED_RESPONSE,
    Client,
    case,
    form,
    keys,
    turns,
    words,
)
from PIL import Image


@case("stored-logprobs")
async def stored_logprobs(client: Client) -> None:
    response = await client.create(RESPONSES, SCORED_RESPONSE)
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


@case("background-logprobs")
async def background_logprobs(client: Client) -> None:
    made = await client.create(RESPONSES, SCORED_RESPONSE | {"background": True})
    await client.wait(path := f"{RESPONSES}/{made}")
    await client.ask(f"{path}?stream=true")


@case("conversation-logprobs")
async def conversation_logprobs(client: Client) -> None:
    made = await client.create("/v1/conversations", {"items": []})
    await client.ask(RESPONSES, SCORED_RESPONSE | {"conversation": made})
    await client.ask(f"/v1/conversations/{made}/items")


@case("conversation")
async def conversation(client: Client) -> None:
    path = f"/v1/conversations/{(made := await client.create('/v1/conversations', {'items': []}))}"
    for _ in range(5):
        await client.ask(f"{path}/items", {"items": turns(20, words(250_000))})
    await client.ask(f"{path}/items?limit=100")
    await client.ask(RESPONSES, {"conversation": made, "input": "a"}, expect=REFUSED)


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
    await over_socket(client, [SCORED_RESPONSE])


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
    body = {"messages": turns(1), "max_tokens": CONTEXT - 500, "unknown": keys(1_990_000)}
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
