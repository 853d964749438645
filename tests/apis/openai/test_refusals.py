"""Bad input gets OpenAI's error shape, names its field, and never reaches the executor."""

import gzip
import json

import pytest

from support.conversations import TIDE, assistant, user
from support.models import served, variant
from support.servers import in_thread
from support.steered import EXECUTOR

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [user("Hi")]}, COMPLETIONS: {"prompt": "Hi"}}


def refusal(server, route, status=400, **request):
    response = server.http.post(route, **request)
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert not server.executor.requests
    return response.json()["error"]


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("temperature", value) for value in (-1, 2.5, "hot")],
        *[("max_tokens", value) for value in (0, -1, 1.5, True)],
        *[("logit_bias", value) for value in ({"a": 1}, {"-1": 1}, {"99999": 1}, {"1": 101})],
        ("max_completion_tokens", 0),
        ("top_p", 1.1),
        ("top_k", -2),
        ("min_p", 2),
        ("n", 0),
        ("n", 10**6),
        ("best_of", 3),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("repetition_penalty", 0),
        ("min_tokens", 10**30),
        ("stop", 5),
        ("stop_token_ids", [10**30]),
        ("lora_path", "adapter"),
        ("session_params", {"id": "a"}),
        ("moderation", {"model": "omni-moderation-latest"}),
        ("bootstrap_host", "h"),
        ("bootstrap_room", 0),
    ],
)
def test_shared_fields(scripted, route, field, value):
    error = refusal(scripted, route, json={**VALID[route], field: value, "stream": True})
    assert error["param"] == field
    assert field in error["message"]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [user("a"), {"role": "bot"}]}, "messages[1].role"),
        (CHAT, {"messages": [user(5)]}, "messages[0].content"),
        (CHAT, {"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "messages[0].content[0]"),
        (
            CHAT,
            {"messages": [assistant(None, function_call={"arguments": "{}"})]},
            "messages[0].function_call.name",
        ),
        (CHAT, {"functions": [{"name": "f"}], "tools": [{"function": {"name": "g"}}]}, "functions"),
        (CHAT, {"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "function_call"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"tools": [TIDE, TIDE]}, "tools[1].function.name"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (
            CHAT,
            {"continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
        ),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", [1, -1]]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]"),
        (COMPLETIONS, {"suffix": "b"}, "suffix"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/tokenize", {}, "prompt"),
    ],
)
def test_fields_of_one_route(scripted, route, fields, param):
    assert refusal(scripted, route, json=VALID.get(route, {}) | fields)["param"] == param


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": "\\ud80"}', b'{"a":' + b"[" * 100_000]
)
def test_broken_bodies(scripted, body):
    assert "body" in refusal(scripted, CHAT, content=body)["message"]


@pytest.mark.parametrize("route", [CHAT, "/v1/responses", "/v1/files"])
@pytest.mark.parametrize("coding", ["gzip", "identity, ZSTD", "unheard-of"])
def test_an_encoded_body_is_refused_by_its_coding(scripted, route, coding):
    body = {"files": {"file": b"a"}} if route == "/v1/files" else {"content": gzip.compress(b"{}")}
    error = refusal(scripted, route, 415, headers={"content-encoding": coding}, **body)
    assert f"Content-Encoding: {coding.split()[-1].lower()}" in error["message"]


def test_a_body_is_judged_by_what_it_is(scripted):
    body = json.dumps(VALID[CHAT]).encode()
    assert "compressed" in refusal(scripted, CHAT, 415, content=gzip.compress(body))["message"]
    for coding in ("identity", "UTF-8"):
        reply = scripted.http.post(CHAT, content=body, headers={"content-encoding": coding})
        assert reply.status_code == 200


@pytest.mark.parametrize("role", ["user", "system", "developer", "tool", "function"])
def test_a_message_with_no_content_is_refused(scripted, role):
    message = {"role": role, "text": "A misnamed field."}
    error = refusal(scripted, CHAT, json={"messages": [user("Hi"), message]})
    assert error["param"] == "messages[1].content" and "required" in error["message"]


@pytest.mark.parametrize(
    ("item", "param"),
    [({"role": "user"}, "content"), ({"type": "function_call_output", "call_id": "a"}, "output")],
)
def test_so_is_an_item(scripted, item, param):
    error = refusal(scripted, "/v1/responses", json={"input": [item]})
    assert error["param"] == f"input[0].{param}"


@pytest.mark.parametrize("content", [None, "", []])
def test_content_that_is_null_or_empty_is_accepted(scripted, content):
    empty = [{"role": role, "content": content} for role in ("system", "user")]
    messages = [*empty, {"role": "assistant"}, user("Hi")]
    assert scripted.http.post(CHAT, json={"messages": messages}).status_code == 200


def test_stop_tokens_must_leave_one_for_min_tokens(scripted):
    model = scripted.executor.model
    others = sorted(set(range(model.vocab_size)) - model.end_token_ids)
    body = {"prompt": "Hi", "stop_token_ids": others, "min_tokens": 1}
    assert refusal(scripted, COMPLETIONS, json=body)["param"] == "stop_token_ids"
    for change in ({"min_tokens": 0}, {"ignore_eos": True}, {"stop_token_ids": others[1:]}):
        assert scripted.http.post(COMPLETIONS, json=body | change | {"max_tokens": 2}).is_success


def test_context_length_gives_both_numbers(scripted):
    for fields, number in (
        ({"prompt": [5] * 9000}, "9000"),
        ({"prompt": [5], "max_tokens": 8192}, "8193"),
    ):
        error = refusal(scripted, COMPLETIONS, json=fields)
        assert error["code"] == "context_length_exceeded"
        assert "8192" in error["message"] and number in error["message"]


def test_what_does_not_exist(scripted):
    assert (
        refusal(scripted, CHAT, 404, json={**VALID[CHAT], "model": "x"})["code"]
        == "model_not_found"
    )
    assert "/v1/nothing" in refusal(scripted, "/v1/nothing", 404)["message"]
    refusal(scripted, "/health", 405)
    assert scripted.http.get("/v1/models/x/y").status_code == 404


def test_what_clients_really_send_is_accepted(scripted):
    nothing = dict.fromkeys(("stop", "n", "seed", "tools", "lora_path", "functions", "logit_bias"))
    odd = {"max_tokens": 9.0, "top_k": -1, "service_tier": "auto", "never_heard_of": {"a": 1}}
    assert scripted.http.post(CHAT, json=VALID[CHAT] | nothing | odd).status_code == 200
    assert scripted.http.post(CHAT, json=VALID[CHAT]).status_code == 200
    limited, unlimited = scripted.executor.requests
    assert (limited.max_tokens, unlimited.max_tokens) == (9, 8192 - len(unlimited.token_ids))


def test_several_models_and_what_each_lacks(smol):
    bare = served(variant(smol, {}), name="/models/bare", executor=EXECUTOR)
    unstoppable = served(smol, name="b", executor=EXECUTOR, output=["detokenize"])
    with in_thread(bare, unstoppable) as server:
        assert refusal(server, CHAT, json=VALID[CHAT])["param"] == "model"
        error = refusal(server, CHAT, json={**VALID[CHAT], "model": bare.name})
        assert "--chat-template" in error["message"]
        assert (
            refusal(server, CHAT, json={**VALID[CHAT], "model": "b", "stop": "a"})["param"]
            == "stop"
        )
        assert (
            server.client.completions.create(model=bare.name, prompt="a").choices[0].text
            == "Hello."
        )
        assert server.client.models.retrieve(bare.name).id == bare.name
