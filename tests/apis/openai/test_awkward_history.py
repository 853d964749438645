"""History that a client cannot mend, and sends again on every turn."""

import json

import pytest

from support.conversations import TIDE, assistant, call, result, user
from support.responses import last_prompt, respond
from tokenlane.apis.http.body import parse_fields
from tokenlane.pipeline.errors import RequestError

ROUTES = [("/v1/chat/completions", "messages"), ("/v1/responses", "input")]
THOUGHTS = [
    {"type": "thinking", "thinking": "Hm so.", "signature": "x"},
    {"type": "reasoning", "text": "Hm so."},
    {"type": "reasoning", "reasoning": "Hm so."},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm so."}]},
    {
        "type": "thinking",
        "thinking": [
            {"type": "text", "text": "Hm "},
            {"type": "reference", "reference_ids": [1]},
            {"type": "text", "text": "so."},
        ],
    },
]


def post(server, path, **fields):
    """As JavaScript does, `json` writes a lone surrogate as an escape."""
    reply = server.http.post(path, content=json.dumps(fields))
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize(("path", "field"), ROUTES)
@pytest.mark.parametrize("thought", THOUGHTS)
@pytest.mark.parametrize("beside", [{}, {"reasoning_content": "Hm so."}])
def test_thinking_parts_are_past_reasoning(scripted, path, field, thought, beside):
    parts = [{"type": "redacted_thinking", "data": "x"}, thought, {"type": "text", "text": "A"}]
    post(scripted, path, **{field: [user("Q"), assistant(parts, **beside), user("And?")]})
    assert "assistant\n<think>Hm so.</think>A<|im_end|>" in last_prompt(scripted)


@pytest.mark.parametrize(("path", "field"), ROUTES)
def test_only_an_assistant_thinks(scripted, path, field):
    post(scripted, path, **{field: [user("Q"), assistant(THOUGHTS[:1]), user("And?")]})
    reply = scripted.http.post(path, json={field: [user(THOUGHTS[:1])]})
    assert reply.json()["error"]["param"] == f"{field}[0].content[0].type"


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"a\ud83e", "a\ufffd"),
        (r"\uDD80\uD83E.", "\ufffd\ufffd."),
        (r"\ud83e\ud83e\udd80\u00e9", "\ufffd🦀é"),
        (r"\\ud83e\\\ud83e\n", "\\ud83e\\\ufffd\n"),
        (r"\\ud83e\udd80", "\\ud83e\ufffd"),
    ],
)
def test_only_lone_surrogates_are_replaced(written, text):
    assert parse_fields(f'{{"{written}": ["{written}"]}}'.encode()) == {text: [text]}


@pytest.mark.parametrize("body", [rb'{"a": "\ud83e"', b'{"a": "\\ud83e\xff"}', rb'{"a": "\ud8"}'])
def test_other_faults_are_still_refused(body):
    with pytest.raises(RequestError, match="not valid JSON"):
        parse_fields(body)


def test_half_an_emoji_on_every_route(scripted):
    half, arguments = "Cut \ud83e", json.dumps({"harbor": "In \ud83e"})
    history = [user("Q"), assistant(None, tool_calls=[call(arguments=arguments)]), result(half)]
    post(scripted, "/v1/chat/completions", messages=history, tools=[TIDE])
    prompt = last_prompt(scripted)
    assert '{"harbor": "In \ufffd"}' in prompt and "Cut \ufffd" in prompt
    items = [
        user("Q"),
        {"type": "function_call", "call_id": "a", "name": "lookup_tide", "arguments": arguments},
        {"type": "function_call_output", "call_id": "a", "output": half},
    ]
    first = post(scripted, "/v1/responses", input=items, metadata={half: half})
    respond(scripted, input="And?", previous_response_id=first["id"])
    prompt = last_prompt(scripted)
    assert '{"harbor": "In \ufffd"}' in prompt and "Cut \ufffd" in prompt
    assert scripted.client.responses.retrieve(first["id"]).metadata == {"Cut \ufffd": "Cut \ufffd"}
    post(scripted, "/v1/completions", prompt=half)
    assert last_prompt(scripted) == "Cut \ufffd"
    assert post(scripted, "/tokenize", prompt=half) == post(
        scripted, "/tokenize", prompt="Cut \ufffd"
    )
