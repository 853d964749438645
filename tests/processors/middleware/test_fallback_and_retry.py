"""Generating again: on another model, or on the same."""

from contextlib import ExitStack

import pytest

from support.conversations import TIDE, user
from support.models import served, variant
from support.plugins import Trouble
from support.servers import in_thread, wait_for
from support.steered import EXECUTOR, HANG
from support.upstreams import Vllm
from tokenlane import ConfigError, RequestError, ServerError
from tokenlane.testing import Harness

DOWN = ServerError("Down.", code="engine_unavailable", status=503)
BUSY = RequestError("Busy.", status=429)
LONG = RequestError("Long.", code="context_length_exceeded")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}


def falling_back(input=(), **options):
    step = {"fallback": {"model": "spare", **options}}
    return Harness(middleware=[step], input=input, models={"spare": "Spare."})


@pytest.mark.parametrize("error", [DOWN, BUSY, LONG])
def test_it_falls_back(error):
    assert falling_back().chat("a", error).text == "Spare."


def test_it_stays_for_a_good_reply_a_bad_request_or_a_failed_plugin():
    assert falling_back().chat("a", "Own.").text == "Own."
    for harness, error in ((falling_back(), RequestError("Bad.")), (falling_back(when=[]), DOWN)):
        with pytest.raises(RequestError, match=str(error)):
            harness.chat("a", error)
    with pytest.raises(ServerError, match="`Trouble` failed"):
        falling_back([Trouble]).chat({"messages": [user("a")], "trouble": "raise"})


def test_the_spare_must_be_served():
    with pytest.raises(ConfigError, match=r"`fallback`.*generates: `toy`"):
        Harness(middleware=[{"fallback": {"model": "spare"}}])


def entry(info, name, to=None, executor=EXECUTOR, **options):
    middleware = [{"fallback": {"model": to, **options}}] if to else []
    return served(info, name=name, executor=executor, middleware=middleware)


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"model": "m", "prompt": "a", **fields})


def test_in_a_server(smol):
    own, spare = entry(variant(smol, context_length=64), "m", "spare"), entry(smol, "spare", "m")
    spare.executor.script = ["Spare."]
    with in_thread(own, spare) as server:
        assert complete(server, prompt="word " * 100).json()["choices"][0]["text"] == "Spare."
        own.executor.script = ["Begun", DOWN]
        stream = complete(server, stream=True).text
        assert "engine_unavailable" in stream and "Spare" not in stream
        own.executor.script = spare.executor.script = [DOWN]
        assert complete(server, stream=True).status_code == 503


def test_a_slow_model_is_left_but_token_ids_keep_to_their_vocabulary(smol):
    own = entry(smol, "m", "spare", wait_seconds=0.1)
    with in_thread(own, entry(variant(smol, added=["<new>"]), "spare")) as server:
        own.executor.script = [HANG]
        assert complete(server).json()["choices"][0]["text"] == "Hello."
        wait_for(lambda: own.executor.aborts == 1)
        own.executor.script = [DOWN]
        assert complete(server, prompt=[5, 6]).status_code == 503


def test_a_remote_engine_that_has_gone(smol):
    spare = entry(smol, "spare", executor=EXECUTOR | {"reply": "Spare."})
    with ExitStack() as engine:
        own = entry(smol, "m", "spare", engine.enter_context(Vllm(smol)).executor)
        with in_thread(own, spare, start=True) as server:
            assert complete(server).json()["choices"][0]["text"] == "Hello."
            engine.close()
            assert complete(server).json()["choices"][0]["text"] == "Spare."


def test_a_reply_that_fails_its_schema_is_never_shown():
    body = {"messages": [user("a")], "response_format": FORMAT, "seed": 1}
    result = Harness(middleware=["retry"]).chat(body, ['{"n": "x"}', "{}", '{"n": 1}'])
    assert (result.text, len(result.prompts)) == ('{"n": 1}', 3)
    assert '{"n": "x"}' in result.prompts[1] and "Try again" not in result.prompts[0]
    assert result.usage.completion_tokens == len('{"n": "x"}.{}.{"n": 1}.')


def test_the_note_takes_its_room_from_max_tokens():
    harness = Harness(middleware=["retry"])
    body = {"messages": [user("a")], "response_format": FORMAT}
    body["max_tokens"] = 8192 - len(harness.prepare(body).token_ids)
    assert harness.chat(body, ["{}", '{"n": 1}']).text == '{"n": 1}'


@pytest.mark.parametrize("step", ["retry", {"guard": {"model": "spare", "judges": "output"}}])
def test_a_held_reply_opens_its_stream_and_may_still_fall_back(smol, step):
    own = served(
        smol, name="m", executor=EXECUTOR, middleware=[{"fallback": {"model": "spare"}}, step]
    )
    body = {"model": "m", "messages": [user("a")], "tools": [TIDE], "stream": True}
    with in_thread(own, entry(smol, "spare"), keep_alive_seconds=0.1) as server:
        own.executor.script = ["Begun", HANG]
        with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert any(line.startswith(":") for line in reply.iter_lines())
        own.executor.script = ["Begun", DOWN]
        stream = server.http.post("/v1/chat/completions", json=body).text
        assert "Hello" in stream and "Begun" not in stream


def test_a_spare_without_the_route_leaves_the_first_error(smol):
    own = entry(smol, "m", "spare")
    own.executor.script = [DOWN]
    spare = served(smol, name="spare", executor=EXECUTOR, input={"completion": False})
    with in_thread(own, spare) as server:
        assert complete(server).status_code == 503


def test_attempts_are_bounded_and_other_errors_are_not_retried():
    harness = Harness(middleware=[{"retry": {"attempts": 2}}])
    body = {"messages": [user("a")], "response_format": FORMAT}
    for replies, status in ((["{}", "{}", '{"n": 1}'], 422), ([DOWN, '{"n": 1}'], 503)):
        with pytest.raises(RequestError) as failure:
            harness.chat(body, replies)
        assert failure.value.status == status


@pytest.mark.parametrize(
    "wrote",
    [
        '{"name": "lookup_tide", "arguments": {"days": 1}}',
        '{"name": "lookup_tide", "arguments": {"harbor": ["Osk"]}}',
        '{"name": "lookup_moon", "arguments": {}}',
        "lookup the tide",
    ],
)
def test_an_invalid_call_is_tried_again(wrote):
    good = '{"name": "lookup_tide", "arguments": {"harbor": "Osk"}}'
    replies = [f"<tool_call>\n{call}\n</tool_call>" for call in (wrote, good)]
    result = Harness(middleware=["retry"]).chat({"messages": [user("a")], "tools": [TIDE]}, replies)
    assert (result.text, result.tool_calls) == ("", [("lookup_tide", '{"harbor": "Osk"}')])
