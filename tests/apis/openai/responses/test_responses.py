"""The Responses API over a scripted executor, against the SDK's own types."""

import json
from functools import partial

import openai
import pytest
from openai.types.responses import CompactedResponse, ResponseItemList

from support.conversations import TIDE, assistant, system, user
from support.models import SEEING_TEMPLATE, seeing, served
from support.paths import DATA
from support.responses import check_stream, events_of, last_prompt, respond, text_of
from support.servers import in_thread, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane.apis.openai.responses.custom_input import CustomInput
from tokenlane.pipeline.errors import ServerError

RECORDED = sorted((DATA / "client_requests").glob("*.json"))
FUNCTION = {"type": "function", **TIDE["function"]}
THOUGHT = "<think>Secret plan.</think>"


def called(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def ask(request, scripted):
    def asking(script="Hello.", **fields):
        scripted.executor.script = [script]
        return respond(scripted, **{"input": "Hi", "stream": request.param} | fields)

    return asking


def test_reasoning_text_and_calls(ask, scripted):
    call = called("lookup_tide", harbor="Osk")
    response = ask(
        f"{THOUGHT}Wait.\n{call}\n{call}", tools=[FUNCTION], metadata={"a": "b"}, top_logprobs=1
    )
    reasoning, message, first, second = response["output"]
    assert (reasoning["content"][0]["text"], reasoning["summary"]) == ("Secret plan.", [])
    assert "".join(entry["token"] for entry in message["content"][0]["logprobs"]) == "Wait."
    assert (first["arguments"], first["call_id"] != second["call_id"]) == (
        '{"harbor": "Osk"}',
        True,
    )
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 5
    assert scripted.http.get(f"/v1/responses/{response['id']}").json() == response


def test_the_prompt_is_that_of_the_same_chat(ask, scripted):
    first = ask(
        f"{THOUGHT}Wait.\n{called('lookup_tide', harbor='Osk')}",
        tools=[FUNCTION],
        instructions="Old.",
    )
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "low"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    bare = [first["output"][0] | {"content": []}, *first["output"][1:]]
    prompts = set()
    for fields in (
        {"previous_response_id": first["id"], "input": [result]},
        *({"input": [user("Hi"), *turn, result]} for turn in (first["output"], references, bare)),
    ):
        ask(tools=[FUNCTION], instructions="New.", **fields)
        prompts.add(last_prompt(scripted))
    calls = [{"id": call_id, "function": {"name": "lookup_tide", "arguments": '{"harbor": "Osk"}'}}]
    turn = assistant("Wait.", reasoning="Secret plan.", tool_calls=calls)
    messages = [system("New."), user("Hi"), turn, {"role": "tool", "content": "low"}]
    scripted.client.chat.completions.create(model="m", messages=messages, tools=[TIDE])
    assert prompts == {last_prompt(scripted)}


def test_a_reached_limit_is_incomplete(ask):
    response = ask("One two three", max_output_tokens=2)
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert (text_of(response), response["output"][0]["status"]) == ("One two", "incomplete")


def test_summaries_and_effort(ask, scripted):
    (reasoning, _) = ask(THOUGHT + "a", reasoning={"summary": "auto"})["output"]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Secret plan."}]
    ask(reasoning={"effort": "none"})
    assert last_prompt(scripted).endswith("<think></think>")


def test_a_failure_sends_error_then_failed(scripted):
    scripted.executor.script = ["So far", ServerError("It broke.", code="broken")]
    events = events_of(scripted.http.post("/v1/responses", json={"input": "Hi", "stream": True}))
    assert check_stream(events)["error"]["message"] == "It broke."
    assert events[-2]["code"] == events[-2]["error"]["code"] == "broken"


def test_the_specifications_event_names(thinking_model):
    with in_thread(thinking_model, reasoning_events="open_responses") as server:
        server.executor.script = [THOUGHT]
        events = events_of(server.http.post("/v1/responses", json={"input": "Hi", "stream": True}))
    assert {"response.reasoning.delta", "response.reasoning.done"} <= {e["type"] for e in events}


def test_namespaces_custom_and_hosted_tools(ask, scripted, caplog):
    space = {"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": [FUNCTION]}
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "custom", "name": "patch"}],
    }
    text = 'a "b"\n\\ 😀'
    response = ask(
        called("sea__lookup_tide", harbor="Osk") + called("patch", input=text),
        tools=[space, {"type": "web_search"}],
        input=[added, user("Hi")],
    )
    function, custom = response["output"]
    assert (function["namespace"], function["name"]) == ("sea", "lookup_tide")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", text)
    assert [tool["type"] for tool in response["tools"]] == ["namespace"]
    assert "web_search" in caplog.text and "web_search" not in last_prompt(scripted)
    output = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "done"}
    ask(previous_response_id=response["id"], input=[output])
    assert last_prompt(scripted).count('"name": "patch"') == 2
    assert '"name": "sea__lookup_tide"' in last_prompt(scripted)


def test_custom_input_is_decoded_however_it_is_cut():
    text = 'é😀\\u0041"\n'
    arguments = json.dumps({"input": text})
    for at in range(len(arguments)):
        decoder = CustomInput()
        assert decoder.feed(arguments[:at]) + decoder.feed(arguments[at:]) + decoder.flush() == text


def test_without_storing_reasoning_travels_encrypted(ask, scripted, caplog):
    response = ask(THOUGHT + "Done.", store=False)
    assert scripted.http.get(f"/v1/responses/{response['id']}").status_code == 404
    reasoning, message = response["output"]
    sealed = reasoning["encrypted_content"]
    for content, survives in (
        (sealed, True),
        (sealed[:-8] + "AAAAAAAA", False),
        ("gAAAAforeign", False),
    ):
        item = {"type": "reasoning", "summary": [], "encrypted_content": content}
        ask(input=[user("Hi"), item, message, user("More")], store=False)
        assert ("Secret plan." in last_prompt(scripted)) == survives
    assert "another server" in caplog.text


def test_input_items_are_paged(ask, scripted):
    first = ask(THOUGHT + "One.", input=[user("a"), assistant("b"), user("c")])
    second = ask(previous_response_id=first["id"], input="d")
    page = scripted.http.get(f"/v1/responses/{second['id']}/input_items", params={"limit": 2})
    assert ResponseItemList.model_validate_json(page.text, strict=True).has_more
    listing = partial(scripted.client.responses.input_items.list, second["id"], limit=2)
    texts = [item.content[0].text for item in listing(order="asc")]
    assert texts == ["a", "b", "c", "Secret plan.", "One.", "d"]
    assert [item.content[0].text for item in listing()] == texts[::-1]


def test_input_tokens(ask, scripted):
    fields = {"input": "How is the tide?", "tools": [FUNCTION], "instructions": "Be brief."}
    counted = scripted.client.responses.input_tokens.count(model="m", **fields)
    assert counted.input_tokens == ask(**fields)["usage"]["input_tokens"]


def test_truncation(ask, scripted):
    turns = [make(f"turn{i} " + "word " * 900) for i in range(10) for make in (user, assistant)]
    fields = {"input": [*turns, user("Last.")], "instructions": "Keep me."}
    error = scripted.http.post("/v1/responses", json=fields).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    ask(**fields, truncation="auto")
    assert last_prompt(scripted).startswith(
        "<|im_start|>system\nKeep me.<|im_end|>\n<|im_start|>user\nturn7"
    )


def test_compaction(ask, scripted):
    scripted.executor.script = ["They chose Tuesday."]
    history = [system("Be brief."), user("Which day?"), assistant("A very long answer.")]
    reply = scripted.http.post("/v1/responses/compact", json={"model": "m", "input": history})
    CompactedResponse.model_validate_json(reply.text, strict=True)
    assert "A very long answer." in last_prompt(scripted) and "Tuesday" not in reply.text
    ask(input=[*reply.json()["output"], user("And?")])
    assert all(
        text in last_prompt(scripted) for text in ("Be brief.", "Which day?", "They chose Tuesday.")
    )
    assert "A very long answer." not in last_prompt(scripted)


def test_background_is_polled_and_resumed(scripted):
    scripted.executor.script = [THOUGHT + "One two three."]
    started = respond(scripted, input="Hi", background=True)
    url = f"/v1/responses/{started['id']}"
    assert started["status"] == "queued"
    wait_for(lambda: scripted.http.get(url).json()["status"] == "completed")
    events = events_of(scripted.http.get(url, params={"stream": "true"}))
    assert check_stream(events) == scripted.http.get(url).json()
    for after in (4, len(events) - 1):
        assert (
            events_of(scripted.http.get(url, params={"stream": "true", "starting_after": after}))
            == events[after + 1 :]
        )
    assert scripted.client.responses.cancel(started["id"]).status == "completed"
    assert text_of(respond(scripted, input="Hi", background=True, stream=True)) == "One two three."


def test_background_outlives_its_stream_until_it_is_cancelled(scripted):
    scripted.executor.script = ["So far", HANG]
    with scripted.client.responses.create(
        model="m", input="Hi", background=True, stream=True
    ) as stream:
        response_id = next(stream).response.id
    assert scripted.client.responses.retrieve(response_id).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="not finished"):
        scripted.client.responses.create(model="m", input="a", previous_response_id=response_id)
    assert scripted.executor.aborts == 0
    assert scripted.client.responses.cancel(response_id).status == "cancelled"
    wait_for(lambda: scripted.executor.aborts == 1)
    *_, last = scripted.client.responses.retrieve(response_id, stream=True)
    assert last.response.status == "cancelled"


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"input": []}, 400, "input"),
        ({"input": [{"role": "bot", "content": "a"}]}, 400, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "f"}]}, 400, "input[0].call_id"),
        ({"input": [{"type": 1}]}, 400, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_\0"}]}, 404, "input[0].id"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, 400, "input"),
        ({"previous_response_id": "resp_\0"}, 400, "previous_response_id"),
        ({"background": True, "store": False}, 400, "background"),
        ({"background": True, "max_output_tokens": 10**6}, 400, "input"),
        ({"conversation": "conv_1"}, 404, "conversation"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            400,
            "tool_choice",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, 400, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, 400, "text.format"),
    ],
)
def test_refusals(scripted, fields, status, param):
    reply = scripted.http.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)


def test_unknown_ids(scripted):
    for method, tail in (("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items")):
        reply = scripted.http.request(method, f"/v1/responses/resp_nothing{tail}")
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "response_not_found")


@pytest.fixture(scope="module")
def seeing_server(smol):
    info = seeing(smol, SEEING_TEMPLATE + "{# <think></think> #}")
    with in_thread(served(info, name="m", executor=EXECUTOR)) as server:
        yield server


@pytest.mark.parametrize(
    "file",
    [file for file in RECORDED if "/v1/embeddings" not in file.read_text()],
    ids=lambda file: file.stem,
)
def test_bodies_recorded_from_real_clients(seeing_server, file):
    scripted = seeing_server
    recorded = json.loads(file.read_text())
    scripted.executor.script = [THOUGHT + "Hello."]
    earlier = respond(scripted, input="Hi")
    body = recorded["body"] | {"model": "m"}
    if "previous_response_id" in body:
        body["previous_response_id"] = earlier["id"]
    for item in body.get("input", ()):
        if isinstance(item, dict) and item.get("type") == "item_reference":
            item["id"] = earlier["output"][item["id"].startswith("msg")]["id"]
    # The script ignores grammars, so it is cut short of the final check.
    scripted.executor.script = ["One two three"]
    if recorded["path"] == "/v1/responses":
        assert text_of(respond(scripted, **body | {"max_output_tokens": 2})) == "One two"
    else:
        reply = scripted.http.post(recorded["path"], json=body | {"max_completion_tokens": 2})
        assert (reply.status_code, '"length"' in reply.text) == (200, True)
