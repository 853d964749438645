"""Responses over a WebSocket: frames, what a socket remembers, lanes and steering."""

import asyncio
import json

import agents
import openai
import pytest

from support.conversations import user
from support.paths import DATA
from support.responses import check_stream, last_prompt, respond, text_of
from support.servers import wait_for
from support.sockets import bare, client_of, opened
from support.steered import HANG
from tokenlane.apis.openai.responses.socket.memory import SocketMemory
from tokenlane.apis.openai.store.chains import extend
from tokenlane.pipeline.errors import ServerError

TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object", "properties": {}}}
CALL = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
STEERING = ("response.steer.accepted", "response.steer.failed")


@pytest.fixture
def socket(scripted):
    scripted.executor.script = ["Fine."]
    with opened(scripted) as client:
        yield client


def steer(socket, target, text="In French.", **fields):
    socket.send({"type": "response.steer", "previous_response_id": target, "input": text} | fields)
    return socket.until(*STEERING)[-1]


def test_a_frame_gets_the_events_of_a_stream_and_is_stored_like_one(scripted, socket):
    socket.create(input="Hi", store=True)
    response = check_stream(socket.until())
    assert text_of(response) == "Fine."
    assert scripted.http.get(f"/v1/responses/{response['id']}").json() == response
    socket.respond(input="And?", previous_response_id=respond(scripted, input="By HTTP")["id"])
    assert "By HTTP" in last_prompt(scripted)


@pytest.mark.parametrize("client", ["codex", "openai"])
def test_recorded_frames(scripted, socket, client):
    calls = CALL.replace("tide", "exec_command").replace("{}", '{"cmd": "ls"}')
    scripted.executor.earlier_scripts = [["Unsaid."], [calls]] if client == "codex" else []
    response = None
    for path in sorted((DATA / "socket_frames").glob(f"{client}-*.json")):
        frame = json.loads(path.read_text())["body"]
        if response:
            frame["previous_response_id"] = response["id"]
        if '"call_id"' in json.dumps(frame["input"]):
            frame["input"][0]["call_id"] = response["output"][0]["call_id"]
        socket.send(frame)
        response = check_stream(socket.until())
    assert text_of(response) == "Fine."
    assert "Weather in Paris?" in last_prompt(scripted)


@pytest.mark.parametrize("how", [{"generate": False}, {"prompt_cache_options": {"prewarm": True}}])
def test_a_warm_up_computes_the_prompt_and_generates_nothing(scripted, socket, how):
    warm = socket.respond(input="Remember this.", tools=[TIDE], tool_choice="required", **how)
    assert (warm["output"], warm["usage"]["output_tokens"]) == ([], 0)
    assert [request.max_tokens for request in scripted.executor.requests] == [0]
    socket.respond(input="Go.", previous_response_id=warm["id"])
    assert "Remember this." in last_prompt(scripted)
    assert socket.respond(tools=[TIDE], **how)["output"] == []
    assert respond(scripted, input="Hi", stream=True, **how)["output"] == []


def test_only_its_own_socket_remembers_a_response_and_only_the_last(scripted, socket):
    first = socket.respond(input="One")
    second = socket.respond(input="Two", previous_response_id=first["id"])
    with opened(scripted) as other:
        refusal = other.refusal(input="Hi", previous_response_id=second["id"])
    assert (refusal["status"], refusal["code"]) == (400, "previous_response_not_found")
    assert scripted.http.get(f"/v1/responses/{second['id']}").status_code == 404
    assert socket.refusal(input="Hi", previous_response_id=first["id"])["code"] == refusal["code"]
    socket.respond(input=[{"id": first["output"][0]["id"]}], previous_response_id=second["id"])
    assert last_prompt(scripted).count("Fine.") == 3


def test_a_failed_continuation_forgets_what_it_continued(socket):
    previous = {"previous_response_id": socket.respond(input="One")["id"]}
    stray = {"type": "function_call_output", "call_id": "nobody", "output": "x"}
    assert socket.refusal(input=[stray], **previous)["param"] == "input[0].call_id"
    assert socket.refusal(input="Two", **previous)["code"] == "previous_response_not_found"


def test_over_the_limit_the_socket_that_holds_most_forgets():
    async def run():
        memory = SocketMemory()
        for name, size in (("small", 10), ("large", 900), ("later", 500)):
            await memory.keep(name, None, name, extend([], [user("a" * size)]), 1500)
        return [bool(await memory.recall(name, name)) for name in ("small", "large", "later")]

    assert asyncio.run(run()) == [True, False, True]


def test_bad_frames_get_errors_in_their_turn_and_the_socket_lives(scripted):
    create = '{"type": "response.create", %s}'
    frames = {
        "{": "not valid JSON",
        "": "not valid JSON",
        b"\xff": "not valid JSON",
        "[]": "JSON object",
        "[" * 100_000: "json_depth",
        "{}": "`type` is required",
        '{"type": ["response.cancel"]}': "response.cancel",
        '{"type": "content_part_buffer.create"}': "content buffers",
        create % '"stream_id": 5': "stream_id",
        create % '"background": true': "background",
        create % '"input": "a", "bootstrap_room": 1': "bootstrap_room",
        create % '"model": "other", "input": "a"': "other",
        create % '"input": "a", "temperature": 9': "temperature",
    }
    with bare(scripted) as raw:
        socket = client_of(raw)
        for frame in (create % r'"input": "\ud83d", "stream_id": null', *frames):
            raw.send(frame)
        check_stream(socket.until())
        for cause in frames.values():
            (event,) = socket.until()
            assert cause in event["error"]["message"]
            assert event["status"] in (400, 404)
            assert event["error"]["code"]
        socket.respond(input="Hi")


def test_a_failure_midway_is_one_final_event(scripted, socket):
    scripted.executor.earlier_scripts = [["Half", ServerError("It broke.", code="broke")]]
    socket.create(input="Hi")
    *_, last = events = socket.until()
    assert (last["status"], last["error"]["code"]) == (500, "broke")
    assert last["sequence_number"] == len(events) - 1
    socket.create(input="Hi")
    check_stream(socket.until())


def test_lanes_run_side_by_side_and_may_fork(scripted, socket):
    first = socket.respond(input="One", stream_id="a")
    scripted.executor.earlier_scripts = [[HANG]]
    socket.create(input="Stuck", stream_id="b")
    socket.until("response.in_progress")
    socket.create(input="Two", stream_id="c", previous_response_id=first["id"])
    events = socket.until()
    assert {event["stream_id"] for event in events} == {"c"}
    assert "One" in last_prompt(scripted)


def test_only_so_many_frames_wait_and_a_hang_up_drops_them(scripted):
    scripted.executor.script = [HANG]
    with opened(scripted) as socket:
        socket.begin(input="Hi")
        for _ in range(257):
            socket.create(input="Hi")
        assert socket.until()[-1]["status"] == 429
    wait_for(lambda: scripted.executor.aborts)
    assert len(scripted.executor.requests) == 1


def test_an_interruption_keeps_the_whole_items_and_the_chain(scripted):
    def until(kind):
        return next(event for event in map(json.loads, raw) if event["type"].endswith(kind))

    scripted.executor.earlier_scripts = [["<think>Hm.</think>Half of it", HANG]]
    with bare(scripted) as raw:
        socket = client_of(raw)
        target = socket.begin(input="First")
        socket.until("response.output_text.delta")
        socket.send(interrupt := {"type": "response.interrupt", "response_id": target})
        assert until("interrupt.accepted")["response_id"] == target
        cut = until("incomplete")["response"]
        assert cut["incomplete_details"] == {"reason": "interrupted"}
        assert ([item["type"] for item in cut["output"]], scripted.executor.aborts) == (
            ["reasoning"],
            1,
        )
        socket.send(interrupt)
        assert until("interrupt.failed")["error"]["code"] == "response_not_active"
        socket.respond(input="Second", previous_response_id=target)
    assert ("First" in last_prompt(scripted), "Half" in last_prompt(scripted)) == (True, False)


def test_steering_ends_a_response_at_a_sentence_and_a_successor_goes_on(scripted, socket):
    scripted.executor.pause = 0.002
    scripted.executor.earlier_scripts = [["It goes on. " * 1500, HANG]]
    settings = {"instructions": "Be brief.", "metadata": {"a": "b"}, "tools": [TIDE]}
    target = socket.begin(input="Plan it.", stream_id="a", **settings)
    assert steer(socket, target)["stream_id"] == "a"
    cut = socket.until()[-1]["response"]
    assert cut["incomplete_details"] == {"reason": "steered"}
    assert text_of(cut).endswith("on.")
    assert cut["usage"]["output_tokens"]
    successor = check_stream(socket.until())
    assert successor["previous_response_id"] == target
    assert all(successor[name] == cut[name] for name in (*settings, "store"))
    assert last_prompt(scripted).index("on.") < last_prompt(scripted).index("In French.")
    assert scripted.executor.aborts == 1


@pytest.mark.parametrize("early", [True, False])
def test_steering_waits_for_the_result_of_a_call(scripted, socket, early):
    scripted.executor.earlier_scripts = [[CALL]]
    scripted.executor.pause = 0.01 if early else 0
    target = socket.begin(input="When?", tools=[TIDE])
    if not early:
        socket.until()
    accepted = steer(socket, target)
    pending = socket.until("response.steer.pending")[-1]
    (stub,) = pending["required_input"]
    assert (pending["steer"], stub["name"]) == (accepted["steer"], "tide")
    socket.respond(input=[stub | {"output": "At noon."}], previous_response_id=target)
    assert last_prompt(scripted).index("At noon.") < last_prompt(scripted).index("In French.")
    assert last_prompt(scripted).count("In French.") == 1


def test_steering_that_cannot_be_applied_comes_back(scripted, socket):
    def code(*arguments, **fields):
        failed = steer(socket, *arguments, **fields)
        assert "id" not in failed["steer"]
        return failed["error"]["code"]

    assert code(socket.respond(input="Hi")["id"]) == "response_already_completed"
    scripted.executor.script = [CALL]
    waiting = socket.respond(input="Hi", tools=[TIDE])["id"]
    accepted = steer(socket, waiting)["steer"]
    socket.create(input="Something else.")
    dropped = socket.until("response.steer.failed")[-1]
    assert dropped["steer"] == accepted | {"input": "In French."}
    socket.until()

    scripted.executor.script = [HANG]
    conversation = scripted.client.conversations.create().id
    bound = socket.begin(input="Hi", conversation=conversation, stream_id="a")
    assert code(bound) == "steering_not_supported"
    target = socket.begin(input="Hi")
    assert code("resp_missing") == "response_not_found"
    assert code(target, model="m") == code(target, []) == "invalid_input"
    assert all(steer(socket, target)["type"] == STEERING[0] for _ in range(16))
    assert code(target) == "too_many_pending_steers"


def test_an_agent_runs_a_tool_loop_over_a_socket(scripted):
    def tide() -> str:
        return "At noon."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key="none") as client:
            model = agents.OpenAIResponsesWSModel("m", client)
            agent = agents.Agent(name="a", model=model, tools=[agents.function_tool(tide)])
            config = agents.RunConfig(tracing_disabled=True)
            result = await agents.Runner.run(agent, "When?", run_config=config)
            await model.close()
            return result.final_output

    scripted.executor.earlier_scripts = [[CALL], ["Noon."]]
    assert asyncio.run(run()) == "Noon."
    assert "At noon." in last_prompt(scripted)
