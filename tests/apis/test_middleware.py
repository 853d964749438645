"""Middleware in a server, on each API, checked against the SDK's types."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.conversations import TIDE, user
from support.middleware import Does
from support.models import served
from support.responses import respond, text_of
from support.servers import in_thread, metric, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane import ServerError

CALL = '<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "Osk"}}\n</tool_call>'
BODIES = {
    "/v1/chat/completions": {"messages": [user("a")]},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
}
KEYS = ["plain", {"name": "search-team", "key": "named"}]


@pytest.fixture(scope="module", params=["", "Inline"])
def running(request, thinking_model):
    layers = [f"support.middleware:{request.param}{name}" for name in ("PassOn", "Does")]
    models = [
        served(thinking_model.info, name="m", executor=EXECUTOR, middleware=layers),
        served(thinking_model.info, name="other", executor=EXECUTOR | {"reply": "Other."}),
    ]
    with in_thread(*models, api_keys=KEYS, inspect_requests=5, limits={"generations": 5}) as server:
        server.http.headers["authorization"], server.client.api_key = "Bearer named", "named"
        server.inline = bool(request.param)
        yield server


@pytest.fixture
def server(running):
    running.executor.reset()
    return running


def post(server, route, **fields):
    return server.http.post(route, json={"model": "m"} | BODIES.get(route, {}) | fields)


def frames(reply):
    lines = [x[6:] for x in reply.text.splitlines() if x.startswith("data: {")]
    return list(map(json.loads, lines))


def joined(pieces):
    if isinstance(pieces[0], dict):
        keys = {key for piece in pieces for key in piece}
        given = {key: [x[key] for x in pieces if x.get(key) is not None] for key in keys}
        return {key: joined(values) for key, values in given.items() if values}
    if isinstance(pieces[0], list):
        items = [item for piece in pieces for item in piece]
        return (
            [joined(items)]
            if items and isinstance(items[0], dict) and "index" in items[0]
            else items
        )
    return "".join(pieces) if isinstance(pieces[0], str) else pieces[-1]


def chat(server, *, stream, **fields):
    """The choice and the usage, as the SDK puts them together."""
    if not stream:
        reply = post(server, "/v1/chat/completions", **fields)
        whole = ChatCompletion.model_validate_json(reply.text, strict=True)
    else:
        state = ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for frame in frames(post(server, "/v1/chat/completions", **fields | options)):
            state.handle_chunk(ChatCompletionChunk.model_validate(frame, strict=True))
        whole = state.current_completion_snapshot
    return whole.choices[0].model_dump(), whole.usage


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_passing_all_on_changes_nothing(server, scripted, route, stream):
    def essence(value):
        if isinstance(value, dict):
            varies = ("id", "item_id", "call_id", "created", "created_at", "completed_at")
            return {key: essence(x) for key, x in value.items() if key not in varies}
        return list(map(essence, value)) if isinstance(value, list) else value

    tools = [{"type": "function"} | TIDE["function"] if "responses" in route else TIDE]
    fields = {"logprobs": 1} if route == "/v1/completions" else {"tools": tools}
    replies = []
    for each in (server, scripted):
        each.executor.script = [f"<think>Hm.</think>Wait.\n{CALL}"]
        reply = post(each, route, stream=stream, **fields)
        replies.append(frames(reply) if stream else [reply.json()])
    if stream and route != "/v1/responses":  # Tokens that gather on the way may share a chunk.
        replies = [[joined([frame["choices"][0] for frame in each])] for each in replies]
    assert essence(replies[0][-1]) == essence(replies[1][-1])
    assert "Osk" in json.dumps(replies[0][-1])


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_with_no_model(server, stream):
    choice, usage = chat(server, stream=stream, do="answer")
    message = choice["message"]
    assert (message["reasoning"], message["content"]) == ("Known.", "From memory.")
    assert (choice["finish_reason"], usage.total_tokens) == ("stop", 0)
    assert text_of(respond(server, model="m", input="a", do="answer", stream=stream)) == (
        "From memory."
    )
    assert server.executor.requests == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal(server, stream):
    choice, _ = chat(server, stream=stream, do="refuse")
    assert (choice["message"]["refusal"], choice["finish_reason"]) == (
        "Not that.",
        "content_filter",
    )
    assert not choice["message"]["content"]
    response = respond(server, model="m", input="a", do="refuse", stream=stream)
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "content_filter"}
    assert response["output"][0]["content"] == [{"type": "refusal", "refusal": "Not that."}]
    reply = post(server, "/v1/completions", do="refuse", stream=stream)
    choices = [x["choices"][0] for x in (frames(reply) if stream else [reply.json()])]
    assert "".join(x.get("refusal", "") for x in choices) == "Not that."
    assert choices[-1]["finish_reason"] == "content_filter"


def test_a_refusal_is_taken_back_as_history(server):
    message = post(server, "/v1/chat/completions", do="refuse").json()["choices"][0]["message"]
    post(server, "/v1/chat/completions", messages=[user("a"), message, user("b")])
    first = respond(server, model="m", input="a", do="refuse")
    respond(server, model="m", input="b", previous_response_id=first["id"])
    respond(server, model="m", input=[user("a"), *first["output"], user("b")])
    decode = server.executor.model.vocabulary.decode
    assert ["Not that." in decode(x.token_ids) for x in server.executor.requests] == [True] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_citations_and_a_plugins_data(server, stream):
    cited = [
        {"url": "https://example.com/a", "title": "A", "start_index": 1, "end_index": 4},
        {"url": "https://example.com/b", "title": "", "start_index": 0, "end_index": 6},
    ]
    data = [{"name": "score", "data": {"value": 0.5}}]
    choice, _ = chat(server, stream=stream, do="cite")
    assert [x["url_citation"] for x in choice["message"]["annotations"]] == cited
    assert choice["message"]["plugin_data"] == data
    response = respond(server, model="m", input="a", do="cite", stream=stream)
    (part,) = response["output"][0]["content"]
    assert part["annotations"] == [{"type": "url_citation"} | x for x in cited]
    assert response["plugin_data"] == data
    stored = server.http.get(f"/v1/responses/{response['id']}").json()
    assert (stored["output"], stored["plugin_data"]) == (response["output"], data)
    respond(server, model="m", input=[user("a"), *response["output"], user("b")])


def test_text_and_citations_around_a_call_find_their_items(server):
    first, call, second = respond(server, model="m", input="a", do="interleave")["output"]
    assert call["arguments"] == "{}"
    cited = [
        part["text"][x["start_index"] : x["end_index"]]
        for part in (*first["content"], *second["content"])
        for x in part["annotations"]
    ]
    assert cited == ["world", "Ag"]


@pytest.mark.parametrize(("key", "name"), [("named", "search-team"), ("plain", None)])
@pytest.mark.parametrize("route", BODIES)
def test_the_caller(server, route, key, name):
    body = BODIES[route] | {"model": "m", "do": "sign"}
    reply = server.http.post(route, json=body, headers={"authorization": f"Bearer {key}"})
    holder = reply.json().get("choices", [reply.json()])[0]
    api = "chat" if "chat" in route else route.rpartition("/")[2]
    (found,) = holder.get("message", holder)["plugin_data"]
    assert found["data"] == [name, reply.headers["x-request-id"], api]


@pytest.mark.parametrize("stream", [False, True])
def test_usage_is_the_sum_and_calls_are_counted_anew(server, stream):
    server.executor.script = [CALL]
    _, once = chat(server, stream=stream, tools=[TIDE])
    before = metric(server, "generation_tokens_total")
    choice, twice = chat(server, stream=stream, tools=[TIDE], do="twice")
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (2, "tool_calls")
    assert (twice.prompt_tokens, twice.total_tokens) == (
        2 * once.prompt_tokens,
        2 * once.total_tokens,
    )
    assert metric(server, "generation_tokens_total") - before == twice.completion_tokens


def test_each_choice_runs_it_with_its_own_seed(server, scripted):
    replies = [post(x, "/v1/chat/completions", n=3, seed=5).json() for x in (server, scripted)]
    assert replies[0]["usage"] == replies[1]["usage"]
    assert sorted(x.seed for x in server.executor.requests) == [5, 6, 7]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_an_error_before_the_first_event_keeps_its_status(server, route, stream):
    denied = post(server, route, do="deny", stream=stream)
    assert (denied.status_code, denied.json()["error"]["code"]) == (402, "unpaid")
    long = {"max_output_tokens" if "responses" in route else "max_tokens": 10**6}
    assert post(server, route, stream=stream, **long).status_code == 400


def test_a_later_failure_is_an_error_event_that_quotes_nothing(server):
    reply = post(server, "/v1/chat/completions", do="fail late", stream=True)
    error = frames(reply)[-1]["error"]
    assert error["message"].endswith("Does` failed: KeyError.") and "secret" not in reply.text
    server.executor.script = ["Hi", ServerError("Gone.", code="engine_unavailable", status=503)]
    assert post(server, "/v1/chat/completions").json()["error"]["code"] == "engine_unavailable"


def test_another_model_and_the_limits(server):
    assert chat(server, stream=True, do="elsewhere", to="other")[0]["message"]["content"] == (
        "Other."
    )
    for fields, cause in (
        ({"do": "forever"}, "limits.generations"),
        ({"do": "elsewhere", "to": "m"}, "limits.generations"),
        ({"do": "elsewhere", "to": "gone"}, "`m`, `other`"),
    ):
        reply = post(server, "/v1/chat/completions", **fields)
        assert reply.status_code == 500 and cause in reply.json()["error"]["message"]
    assert len(server.executor.requests) == 5


@pytest.mark.parametrize(("do", "running_at_once"), [("", 1), ("fan out", 3)])
def test_a_hang_up_ends_every_generation(server, do, running_at_once):
    server.executor.script, closed = ["Hi", HANG], Does.closed
    with ThreadPoolExecutor() as pool:
        body = BODIES["/v1/chat/completions"] | {"model": "m", "do": do}
        asked = pool.submit(server.http.post, "/v1/chat/completions", json=body, timeout=0.5)
        assert asked.exception()
    wait_for(lambda: server.executor.aborts == running_at_once)
    wait_for(lambda: do or Does.closed == closed + 1)


def test_a_background_response_runs_it_and_can_be_cancelled(server):
    create = server.client.responses.create
    done = create(model="m", input="a", background=True, extra_body={"do": "answer"})
    wait_for(lambda: server.client.responses.retrieve(done.id).output_text == "From memory.")
    server.executor.script = [HANG]
    waiting = create(model="m", input="a", background=True)
    wait_for(lambda: server.executor.requests)
    assert server.client.responses.cancel(waiting.id).status == "cancelled"
    wait_for(lambda: server.executor.aborts == 1)


def test_scores_pass_through_it(server):
    body = {"query": "a", "items": ["b"], "label_token_ids": [5]}
    assert len(post(server, "/v1/score", **body).json()["scores"]) == 1
    wait_for(lambda: "/v1/score" in server.http.get("/inspect/requests").text)


def test_one_that_blocks_stalls_no_other_model(server, monkeypatch):
    if server.inline:
        pytest.skip("an inline one promises not to block")
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(Does, "blocked", True)
            waiting = pool.submit(post, server, "/v1/chat/completions", do="block")
            for _ in range(5):
                assert post(server, "/v1/chat/completions", model="other").status_code == 200
            assert not waiting.done()
        assert waiting.result().status_code == 200
