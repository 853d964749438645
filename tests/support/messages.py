"""The Messages API as its SDK sees it, held to the SDK's types."""

import json
import re

import anthropic
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from pydantic import TypeAdapter

from support.conversations import TIDE as _TIDE
from support.conversations import user

TIDE = {
    "name": "lookup_tide",
    "description": _TIDE["function"]["description"],
    "input_schema": _TIDE["function"]["parameters"],
}
CALL = '<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "Osk"}}\n</tool_call>'
_EVENTS = TypeAdapter(RawMessageStreamEvent), TypeAdapter(BetaRawMessageStreamEvent)
_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )*content_block_stop )*"
    r"message_delta message_stop"
)


def sdk(server, key="none"):
    if "anthropic" not in vars(server):
        server.anthropic = anthropic.Anthropic(
            base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True
        )
    return server.anthropic


def text(words):
    return {"type": "text", "text": words}


def use(id="t1", name="lookup_tide", **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def result(content="low", id="t1", **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def post(server, route="", headers=None, **fields):
    body = {"model": "m", "max_tokens": 200, "messages": [user("Hi")]} | fields
    return server.http.post(f"/v1/messages{route}", json=body, headers=headers)


def events_of(reply):
    """Without pings. Each is named after its type."""
    assert reply.status_code == 200, reply.text
    frames = re.findall(r"event: (\w+)\ndata: (.*)\n\n", reply.text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in frames) == reply.text
    events = [json.loads(data) for _, data in frames]
    assert [event["type"] for event in events] == [name for name, _ in frames]
    return [event for event in events if event["type"] != "ping"]


def message_of(reply):
    """A stream is put together more strictly than by the SDK, which mends a call's JSON."""
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"] == "application/json":
        message = reply.json()
    else:
        message = _accumulated(events_of(reply))
    Message.model_validate(message)
    BetaMessage.model_validate(message)
    return message


def create(server, **fields):
    return message_of(post(server, **fields))


def both(server, **fields):
    """The whole reply, once the stream has been found to add up to it."""
    whole, streamed = (create(server, stream=stream, **fields) for stream in (False, True))
    assert _without_ids(whole) == _without_ids(streamed)
    return whole


def refusal(server, status=400, **fields):
    reply = post(server, **fields)
    assert reply.status_code == status, reply.text
    assert reply.json()["type"] == "error"
    return reply.json()["error"]["message"]


def last_prompt(server):
    ids = server.executor.requests[-1].token_ids
    return server.executor.model.tokenizer.decode(ids, skip_special_tokens=False)


def prompt(server, *messages, **fields):
    create(server, messages=messages or [user("Hi")], **fields)
    return last_prompt(server)


def _accumulated(events):
    assert _ORDER.fullmatch(" ".join(event["type"] for event in events)), events
    message, arguments = events[0]["message"], ""
    for event in events:
        for adapter in _EVENTS:
            adapter.validate_python(event)
        if event["type"] == "content_block_start":
            message["content"].append(block := event["content_block"])
        assert event.get("index") in (None, len(message["content"]) - 1)
        delta = dict(event.get("delta", {}))
        if event["type"] == "message_delta":
            message |= delta | {k: v for k, v in event.items() if k not in ("type", "delta")}
        elif event["type"] == "content_block_stop" and block["type"] == "tool_use":
            block["input"], arguments = json.loads(arguments), ""
        elif "partial_json" in delta:
            arguments += delta["partial_json"]
        elif "citation" in delta:
            block.setdefault("citations", []).append(delta["citation"])
        elif delta.pop("type", None):
            delta.pop("estimated_tokens", None)
            ((key, piece),) = delta.items()
            block[key] += piece
    return message


def _without_ids(message):
    return re.sub(r'"(id": "[^"]*|tl1\.[^"]*)"', "", json.dumps(message, sort_keys=True))
