"""Visits that the server remembers. A later turn has no needle: it must come from the history."""

import asyncio
import json

import aiohttp
from soak_checker import Wrong, choices_of, error_in, response_of, same, text_of
from soak_client import Visit
from soak_models import FILLERS, NEEDLES
from soak_stateless import CHAT, user

RESPONSES = "/v1/responses"
_ENDS = ("response.completed", "response.incomplete", "error")


def _turn(visit: Visit, *, first: bool = True, **fields: object) -> tuple[dict, str]:
    """A body, and the right reply."""
    body, count = visit.sampling()
    words = visit.words() if first else visit.rng.choices(FILLERS, k=5)
    body |= {"input": "".join(words), "max_output_tokens": count}
    return body | fields, visit.needle * count


async def _respond(visit: Visit, **fields: object) -> dict:
    body, expected = _turn(visit, **fields)
    if visit.stream:
        response = response_of([x for x in await visit.events(RESPONSES, body) if x != "[DONE]"])
    else:
        response = await visit.json(RESPONSES, body)
    same(text_of(response), expected, "the response")
    return response


async def _ended(visit: Visit, path: str, *unfinished: str) -> dict:
    while (found := await visit.json(f"GET {path}", poll=True))["status"] in unfinished:
        await asyncio.sleep(0.4)
    return found


async def unstored(visit: Visit) -> None:
    await _respond(visit, store=False)


async def stored(visit: Visit) -> None:
    first = await _respond(visit)
    path = f"{RESPONSES}/{first['id']}"
    match visit.rng.randrange(4):
        case 0:
            same(await visit.json(f"GET {path}"), first, "the stored response")
        case 1:
            await visit.refused(404, f"GET {path}", key=visit.other_key)
        case 2:
            await _respond(visit, first=False, previous_response_id=first["id"])
        case 3:
            await visit.send(f"DELETE {path}")
            await visit.refused(404, f"GET {path}")


async def background(visit: Visit) -> None:
    body, expected = _turn(visit, background=True)
    if cancels := visit.rng.random() < 0.25:
        body["max_output_tokens"], expected = 100, visit.needle * 100
    path = f"{RESPONSES}/{(await visit.json(RESPONSES, body))['id']}"
    if cancels and (await visit.json(f"{path}/cancel"))["status"] == "cancelled":
        same((await visit.json(f"GET {path}"))["status"], "cancelled", "the status")
    elif visit.stream:
        events = await visit.events(f"GET {path}?stream=true")
        same(text_of(response_of([x for x in events if x != "[DONE]"])), expected, "the response")
    else:
        same(text_of(await _ended(visit, path, "queued", "in_progress")), expected, "the response")


async def conversation(visit: Visit) -> None:
    words = visit.words()
    id = (await visit.json("/v1/conversations", {"items": user(words)}))["id"]
    response = await _respond(visit, first=False, conversation=id, store=visit.rng.random() < 0.5)
    items = (await visit.json(f"GET /v1/conversations/{id}/items?order=asc"))["data"]
    texts = [item["content"][0]["text"] for item in items]
    same(texts[::2], ["".join(words), text_of(response)], "the conversation")
    if visit.rng.random() < 0.5:
        await visit.send(f"DELETE /v1/conversations/{id}")


async def socket(visit: Visit) -> None:
    async with visit.session.ws_connect(RESPONSES, headers=visit.headers()) as connection:

        async def create(body: dict) -> None:
            visit.sent["requests"] += 1
            await connection.send_json(body | {"type": "response.create", "store": False})

        previous = None
        for _ in range(visit.rng.randint(1, 5)):
            body, expected = _turn(visit, first=not previous, previous_response_id=previous)
            await create(body)
            events = [await connection.receive_json()]
            while events[-1]["type"] not in _ENDS:
                events.append(await connection.receive_json())
            same(text_of(response := response_of(events)), expected, "the response")
            previous = response["id"]
        if visit.rng.random() < 0.3:  # It leaves in the middle of one.
            await create(_turn(visit, max_output_tokens=900)[0])
            await connection.receive_json()


async def _upload(visit: Visit, content: str, purpose: str) -> str:
    form = aiohttp.FormData({"purpose": purpose})
    form.add_field("file", content.encode(), filename="soak.txt")
    return (await visit.json("/v1/files", data=form))["id"]


async def file(visit: Visit) -> None:
    id = await _upload(visit, content := "".join(visit.words()), "user_data")
    try:
        same(await visit.send(f"GET /v1/files/{id}/content"), content, "the file")
        await visit.refused(404, f"GET /v1/files/{id}", key=visit.other_key)
        parts = [{"type": "input_file", "file_id": id}]
        await _respond(visit, input=[{"role": "user", "content": parts}], store=False)
    finally:
        await visit.send(f"DELETE /v1/files/{id}")


async def batch(visit: Visit) -> None:
    needles = visit.rng.sample(NEEDLES, visit.rng.randint(1, 8))
    body = {"model": visit.model, "max_tokens": 3}
    line = {"method": "POST", "url": CHAT}
    lines = (
        line | {"custom_id": needle, "body": body | {"messages": user(visit.words(needle))}}
        for needle in needles
    )
    ids = [await _upload(visit, "\n".join(map(json.dumps, lines)), "batch")]
    order = {"input_file_id": ids[0], "endpoint": CHAT, "completion_window": "2m"}
    path = f"/v1/batches/{(await visit.json('/v1/batches', order))['id']}"
    visit.sent.update(requests=len(needles), batches=1)
    ended = await _ended(visit, path, "validating", "in_progress", "finalizing")
    ids += filter(None, [ended["output_file_id"], ended["error_file_id"]])
    texts = [await visit.send(f"GET /v1/files/{id}/content") for id in ids[1:]]
    for id in ids:
        await visit.send(f"DELETE /v1/files/{id}")
    results = [json.loads(line) for text in texts for line in text.splitlines()]
    same(sorted(x["custom_id"] for x in results), sorted(needles), "the lines that were answered")
    for result in results:
        if not (reply := result["response"]):
            raise Wrong(f"a line was not run: {result}")
        if reply["status_code"] != 200:
            raise error_in(reply["body"], reply["status_code"])
        same(choices_of([reply["body"]])[0], [result["custom_id"] * 3], "a line's reply")
