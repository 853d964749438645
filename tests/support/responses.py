"""Checks that every Responses reply and stream must pass."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def events_of(reply):
    assert reply.status_code == 200, reply.text
    *blocks, done = reply.text.strip().split("\n\n")
    assert done == "data: [DONE]"
    events = []
    for block in (each for each in blocks if each != ": keep-alive"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def check_stream(events):
    """Returns the final response."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    done, current, deltas = [], None, {}
    for event in events:
        _EVENT.validate_json(json.dumps(event), strict=True)
        stem, _, stage = event["type"].rpartition(".")
        if stem == "response.output_item":
            assert (event["output_index"], current is None) == (len(done), stage == "added")
            current = event["item"]["id"] if stage == "added" else done.append(event["item"])
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (current, len(done))
            if stage == "delta":
                deltas[stem] = deltas.get(stem, "") + event["delta"]
            elif stage == "done" and "part" not in event:
                assert deltas.pop(stem, "") == event.get(
                    "text", event.get("arguments", event.get("input", event.get("refusal")))
                )
    final = events[-1]["response"]
    assert (events[-1]["type"], final["output"]) == (f"response.{final['status']}", done)
    return final


def respond(server, **fields):
    reply = server.http.post("/v1/responses", json=fields)
    if fields.get("stream"):
        return check_stream(events_of(reply))
    assert reply.status_code == 200, reply.text
    Response.model_validate_json(reply.text, strict=True)
    return reply.json()


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for message in messages for part in message["content"])


def last_prompt(server):
    return server.executor.model.vocabulary.decode(server.executor.requests[-1].token_ids)
