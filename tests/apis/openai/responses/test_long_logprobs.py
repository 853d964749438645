"""Long logprobs are kept compressed, and read the same by every way to them."""

import pytest

from support.batches import finished, line, submit
from support.conversations import user
from support.responses import check_stream, events_of, last_prompt, respond
from support.sockets import opened
from tokenlane.apis.http import long_json, replies
from tokenlane.apis.openai.store import batch_lease, store

TEXT = "One, two\u2028three, four and five."
SCORED = {"input": "a", "top_logprobs": 1}


@pytest.fixture
def parts(scripted, monkeypatch):
    """As a short reply has them. From then on, everything counts as long."""
    scripted.executor.script = [TEXT]
    content = content_of(respond(scripted, **SCORED))
    assert "".join(bytes(x["bytes"]).hex() for x in content[0]["logprobs"]) == TEXT.encode().hex()
    monkeypatch.setattr(long_json, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(replies, "_CHUNK_BYTES", 101)
    monkeypatch.setattr(batch_lease, "CHUNK_BYTES", 500)
    monkeypatch.setattr(store, "_PAGE_BYTES", 1)
    return content


def content_of(response):
    (message,) = response["output"]
    return message["content"]


@pytest.mark.parametrize("how", [{}, {"stream": True}, {"stream": True, "background": True}])
def test_in_a_response_and_its_successor(scripted, parts, how):
    path = f"/v1/responses/{(response := respond(scripted, **SCORED | how))['id']}"
    assert content_of(response) == content_of(scripted.http.get(path).json()) == parts
    if how.get("background"):
        assert check_stream(events_of(scripted.http.get(f"{path}?stream=true"))) == response
        assert scripted.http.post(f"{path}/cancel").json() == response
    following = respond(scripted, input="b", previous_response_id=response["id"])
    assert TEXT in last_prompt(scripted)
    listed = scripted.http.get(f"/v1/responses/{following['id']}/input_items").json()
    assert listed["data"][1]["content"] == parts


def test_in_a_conversation_and_by_reference(scripted, parts):
    made, http = scripted.client.conversations.create().id, scripted.http
    path = f"/v1/conversations/{made}/items"
    (message,) = respond(scripted, **SCORED, conversation=made)["output"]
    assert http.get(f"{path}/{message['id']}").json()["content"] == parts
    reference = {"type": "item_reference", "id": message["id"]}
    assert http.post(path, json={"items": [reference]}).json()["data"][0]["content"] == parts
    compacted = http.post("/v1/responses/compact", json={"model": "m", "input": "c"}).json()
    respond(scripted, input=[reference, *compacted["output"], user("b")], conversation=made)
    listed = http.get(f"{path}?order=asc").json()["data"]
    assert [item["content"] for item in listed[1:4]] == [parts] * 3


def test_on_a_socket_that_remembers_it(scripted, parts):
    with opened(scripted) as socket:
        response = socket.respond(**SCORED)
        assert content_of(response) == parts
        socket.respond(input="b", previous_response_id=response["id"])
    assert TEXT in last_prompt(scripted)


def test_in_a_batch(scripted, parts):
    lines = [line(name, "/v1/responses", **SCORED) for name in "ab"]
    _, results, _ = finished(scripted, submit(scripted, lines, "/v1/responses"))
    assert [content_of(result["response"]["body"]) for result in results] == [parts] * 2
