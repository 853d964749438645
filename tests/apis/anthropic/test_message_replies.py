"""What a message holds, whole and streamed."""

import anthropic
import pytest
from anthropic import beta_tool
from pydantic import BaseModel

from support.conversations import assistant, user
from support.messages import (
    CALL,
    TIDE,
    both,
    create,
    events_of,
    last_prompt,
    post,
    prompt,
    refusal,
    result,
    sdk,
    text,
)
from support.models import served, variant
from support.servers import in_thread, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane import ServerError

ASK = {"model": "m", "max_tokens": 200, "messages": [user("Hi")]}


@pytest.fixture(scope="module")
def running(thinking_model):
    info = thinking_model.info
    layers = ["support.middleware:PassOn", "support.middleware:Does"]
    models = (
        served(info, name="m", executor=EXECUTOR, middleware=layers),
        served(variant(info, context_length=40), name="org/short", executor=EXECUTOR),
    )
    with in_thread(*models, keep_alive_seconds=0.1, api_keys=["one", "two"]) as server:
        server.http.headers["x-api-key"], server.short = "one", models[1].executor
        sdk(server, "one")
        yield server


@pytest.fixture
def guarded(running):
    running.executor.reset()
    return running


def test_thinking_text_and_calls(scripted):
    scripted.executor.script = [f"<think>Hm.</think>Wait.{CALL}{CALL}"]
    message = both(scripted, tools=[TIDE])
    thought, said, first, second = message["content"]
    assert (thought["thinking"], said, first["input"]) == ("Hm.", text("Wait."), {"harbor": "Osk"})
    assert thought["signature"] and first["id"] != second["id"]
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)
    usage = message["usage"]
    assert usage["input_tokens"] == len(scripted.executor.requests[0].token_ids)
    assert 0 < usage["output_tokens_details"]["thinking_tokens"] < usage["output_tokens"]
    with sdk(scripted).messages.stream(**ASK, tools=[TIDE]) as stream:
        assert stream.get_final_message().content[3].input == {"harbor": "Osk"}


@pytest.mark.parametrize("display", ["omitted", "updates"])
def test_hidden_thinking_comes_back_in_its_signature(scripted, display):
    scripted.executor.script = ["<think>" + "A secret plan. " * 10 + "</think>Yes."]
    thinking = {"type": "adaptive", "display": display}
    streamed = post(scripted, thinking=thinking, stream=True).text
    assert "secret" not in streamed and '"estimated_tokens":32' in streamed
    content = both(scripted, thinking=thinking)["content"]
    assert content[0]["thinking"] == ""
    assert "A secret plan." in prompt(scripted, user("Hi"), assistant(content), user("So?"))


@pytest.mark.parametrize("tokens_per_step", [1, 50])
@pytest.mark.parametrize("server", ["scripted", "guarded"])
def test_the_stop_sequence_that_matched(request, server, tokens_per_step):
    server = request.getfixturevalue(server)
    server.executor.script, server.executor.tokens_per_step = ["One two three"], tokens_per_step
    message = both(server, stop_sequences=["three", "wo t", "never"])
    assert message["content"] == [text("One t")]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "wo t")
    message = both(server, stop_sequences=["never"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


def test_max_tokens_is_a_ceiling(guarded):
    guarded.short.script = ["word " * 50]
    message = both(guarded, model="org/short", max_tokens=32000)
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["input_tokens"] + message["usage"]["output_tokens"] == 40
    for limit in (3, 0):
        message = both(guarded, model="org/short", max_tokens=limit)
        assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("max_tokens", limit)
    assert message["content"] == []


@pytest.mark.parametrize("words", [40, 100_000])
def test_an_overflow_is_worded_for_claude_code_and_litellm(guarded, words):
    fields = {"model": "org/short", "messages": [user("word " * words)]}
    message = refusal(guarded, stream=True, **fields)
    assert message.startswith("prompt is too long")
    assert "This model's maximum context length is 40 tokens" in message
    if words == 40:
        tokens = post(guarded, "/count_tokens", **fields).json()["input_tokens"]
        assert message.startswith(f"prompt is too long: {tokens} tokens > 39 maximum")


def test_what_middleware_adds(guarded):
    refused = both(guarded, do="refuse")
    assert (refused["stop_reason"], refused["content"]) == ("refusal", [text("Not that.")])
    assert refused["stop_details"]["explanation"] == "Not that."
    cited = both(guarded, do="cite")
    assert [x["cited_text"] for x in cited["content"][0]["citations"]] == ["ell", "Hello."]
    assert cited["plugin_data"] == [{"name": "score", "data": {"value": 0.5}}]
    before, called, after = both(guarded, do="interleave")["content"]
    assert (before["text"], called["input"], after["text"]) == ("Hello world", {}, "Again")
    assert after["citations"][0]["cited_text"] == "world"
    assert create(guarded, do="sign")["plugin_data"][0]["data"][2] == "messages"


@pytest.mark.parametrize("script", [[], ["Hel"]])
def test_a_failure_in_a_stream(scripted, script):
    scripted.executor.script = [*script, ServerError("The engine is gone.", status=503)]
    error = {"type": "overloaded_error", "message": "The engine is gone."}
    events = events_of(post(scripted, stream=True))
    assert (events[0]["type"], events[-1]["error"]) == ("message_start", error)
    assert post(scripted).json()["error"] == error
    with pytest.raises(anthropic.APIStatusError, match="engine is gone"):
        list(sdk(scripted).messages.create(**ASK, stream=True))


def test_a_quiet_stream_starts_then_pings_and_a_hang_up_ends_it(guarded):
    guarded.short.script, guarded.short.aborts = [HANG], 0
    body = ASK | {"model": "org/short", "stream": True}
    with guarded.http.stream("POST", "/v1/messages", json=body) as reply:
        names = (line for line in reply.iter_lines() if line.startswith("event:"))
        assert "event: message_start" in names and next(names) == "event: ping"
    assert wait_for(lambda: guarded.short.aborts) == 1


def test_keys_errors_and_request_ids(guarded):
    client = sdk(guarded)
    assert client.messages.create(**ASK)._request_id.startswith("req_")
    post(guarded, headers={"x-api-key": "", "authorization": "Bearer two"})
    first, second = (request.cache_salt for request in guarded.executor.requests)
    assert first != second
    for caller, fields, status, kind in (
        (client.with_options(api_key="wrong"), {}, 401, "authentication_error"),
        (client, {"model": "claude"}, 404, "not_found_error"),
        (client, {"extra_body": {"do": "deny"}}, 402, "billing_error"),
        (client, {"extra_body": {"do": "fail late"}}, 500, "api_error"),
        (client, {"messages": []}, 400, "invalid_request_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as raised:
            caller.messages.create(**ASK | fields)
        body = anthropic.types.ErrorResponse.model_validate(raised.value.body)
        assert (raised.value.status_code, body.error.type) == (status, kind)
        assert body.request_id == raised.value.request_id


def test_models_are_listed_in_pages(guarded):
    models = sdk(guarded).models
    assert [each.id for each in models.list(limit=1)] == ["m", "org/short"]
    assert [each.id for each in models.list(before_id="org/short").data] == ["m"]
    assert not models.list(lifecycle=["retired"]).data
    assert models.retrieve("org/short").max_input_tokens == 40
    with pytest.raises(anthropic.BadRequestError, match="after_id"):
        models.list(after_id="gone")


def test_the_tool_runner_falls_back_from_threads(scripted):
    @beta_tool
    def lookup_tide(harbor: str) -> str:
        """Look it up."""
        return f"Low at {harbor}."

    scripted.executor.earlier_scripts = [[CALL]]
    final = sdk(scripted).beta.messages.tool_runner(**ASK, tools=[lookup_tide]).until_done()
    assert final.content[0].text == "Hello."
    assert "Hi" in last_prompt(scripted) and "Low at Osk." in last_prompt(scripted)


def test_structured_output(scripted):
    class Place(BaseModel):
        city: str

    scripted.executor.script = ['{"city": "Osk"}']
    assert sdk(scripted).messages.parse(**ASK, output_format=Place).parsed_output.city == "Osk"
    assert scripted.executor.requests[0].constraint.param == "output_config.format"
    scripted.executor.script = ['{"city": 1}']
    older = {"type": "json_schema", "schema": Place.model_json_schema()}
    assert "`output_format`" in refusal(scripted, 422, output_format=older)


def test_a_second_turn_reads_the_first_from_the_cache(real):
    fields = {"model": None, "system": "Be brief. " * 20, "max_tokens": 4, "temperature": 0}
    assert create(real, **fields | {"max_tokens": 0})["content"] == []
    messages = [user("Hi"), assistant([text("Hello")]), user([result(), text("So?")])]
    start, *_, delta, _ = events_of(post(real, stream=True, messages=messages, **fields))
    count = post(real, "/count_tokens", messages=messages, **fields).json()["input_tokens"]
    for usage in (start["message"]["usage"], delta["usage"]):
        assert usage["cache_read_input_tokens"] >= 48
        assert usage["cache_read_input_tokens"] + usage["input_tokens"] == count
