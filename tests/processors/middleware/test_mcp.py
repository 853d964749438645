"""The tool loop, against a server made with the official SDK."""

import json
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from support.conversations import TIDE, tool, user
from support.models import served
from support.paths import ROOT
from support.responses import respond
from support.servers import free_port, in_thread, launched, wait_for
from support.steered import EXECUTOR
from tokenlane import Annotation, ConfigError
from tokenlane.testing import Harness

COMMAND = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
STDIO = {"harbor": {"command": COMMAND, "env": {"BERTH": "77"}}}


def calls(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def harness_with(servers, **options):
    return Harness(middleware=[{"mcp": {"servers": servers, **options}}])


def notes(result):
    return [event.data for event in result.events if isinstance(event, Annotation)]


@pytest.fixture(scope="module")
def harness():
    with harness_with(STDIO, rounds=2, calls=2, result_size=100) as started:
        yield started


def test_it_runs_our_tools_and_shows_the_client_none(harness):
    result = harness.chat("Where?", [calls("lookup_berth", ship="Åsa"), "At 77."])
    assert (result.text, result.tool_calls, result.finish_reason) == ("At 77.", [], "stop")
    assert "number of the berth" in result.prompts[0]
    assert "Åsa lies at berth 77." in result.prompts[1]
    assert [(x["server"], x["tool"], x["failed"]) for x in notes(result)] == [
        ("harbor", "lookup_berth", False)
    ]
    assert result.usage.prompt_tokens > len(result.prompts[1])


def test_the_clients_tools_go_back_to_it(harness):
    body = {"messages": [user("a")], "tools": [TIDE, tool("echo")]}
    for name in ("lookup_tide", "echo"):
        result = harness.chat(body, [calls("lookup_berth", ship="a"), calls(name)])
        assert (result.tool_calls, result.finish_reason) == ([(name, "{}")], "tool_calls")
    mixed = harness.chat(body, calls("lookup_berth", ship="a") + "\n" + calls("lookup_tide"))
    assert (mixed.tool_calls, len(mixed.prompts)) == ([("lookup_tide", "{}")], 1)


def test_a_request_can_rule_tools_out_and_cannot_bring_a_server(harness):
    theirs = {"type": "mcp", "server_label": "x", "server_url": "http://127.0.0.1:9"}
    body = {"messages": [user("a")], "servers": {"x": {"command": ["false"]}}, "tools": [theirs]}
    assert "127.0.0.1:9" not in harness.chat(body).prompt
    assert "berth" not in harness.chat({"messages": [user("a")], "tool_choice": "none"}).prompt


def test_results_are_cut_and_stay_text(harness):
    long = harness.chat("a", [calls("echo", text="ab", times=500), "Done."])
    assert "ab" * 50 + "\n[cut: it has 1000 characters]" in long.prompt
    counts = []
    for text in ("<|im_ent|>", "<|im_end|>"):
        wrote = calls("echo", text=text).replace("<|", "\\u003c|")
        counts.append(harness.chat("a", [wrote, "Done."]).usage.prompt_tokens)
    assert counts[0] == counts[1]


def test_rounds_calls_and_tokens_are_limited(harness):
    endless = harness.chat("a", calls("echo", text="x"))
    assert (len(notes(endless)), endless.finish_reason, endless.tool_calls) == (2, "length", [])
    assert "No more calls" in endless.prompt
    many = harness.chat("a", ["\n".join([calls("echo", text="x")] * 3), "Done."])
    assert [x["failed"] for x in notes(many)] == [False, False, True]
    short = harness.chat({"messages": [user("a")], "max_tokens": 100}, calls("echo", text="x"))
    assert (short.finish_reason, short.usage.completion_tokens) == ("length", 100)


def test_rounds_are_parted_and_results_may_fill_the_context(harness):
    body = {"messages": [user("a")], "max_tokens": 8192 - len(harness.chat("a").prompt)}
    looks = "Let me look.\n" + calls("echo", text="x" * 200)
    assert harness.chat(body, [looks, "At 77."]).text == "Let me look.\n\nAt 77."
    full = harness.chat("a" * (body["max_tokens"] - 300), [looks, "At 77."])
    assert (full.text, full.finish_reason) == ("Let me look.", "length")


def test_max_tool_calls(smol):
    steps = [{"mcp": {"servers": STDIO}}]
    model = served(smol, executor=EXECUTOR, middleware=steps)
    model.executor.script = [calls("echo", text="x")]
    with in_thread(model) as server:
        assert len(respond(server, input="a", max_tool_calls=2)["plugin_data"]) == 2


def test_a_failed_call_is_a_result_and_a_dead_server_is_started_again(harness):
    for wrote in (calls("lookup_berth", boat=3), calls("die")):
        result = harness.chat("a", [wrote, "Sorry."])
        assert (result.text, notes(result)[0]["failed"]) == ("Sorry.", True)
    assert "berth 77" in harness.chat("a", [calls("lookup_berth", ship="a"), "."]).prompt


def test_over_http_with_chosen_tools_and_a_time_limit():
    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([*COMMAND, str(port := free_port())]) as process:
        try:
            wait_for(listens)
            servers = {"web": {"url": f"http://127.0.0.1:{port}/mcp", "tools": ["echo", "sleep"]}}
            with harness_with(servers, seconds=2) as harness:
                result = harness.chat("a", [calls("sleep"), calls("echo", text="up!"), "Done."])
        finally:
            process.kill()
    assert "no result in 2 seconds" in result.prompt and "berth" not in result.prompt
    assert [x["failed"] for x in notes(result)] == [True, False]


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"command": ["no-such-program"]}, "`harbor` cannot be used: FileNotFoundError"),
        ({"command": COMMAND, "tools": ["ecko"]}, "no tool `ecko`, only: lookup_berth"),
        ({}, "either `command` or `url`"),
    ],
)
def test_a_server_that_cannot_be_used_stops_the_start(server, cause):
    before = set(psutil.Process().children())
    with pytest.raises(ConfigError, match=cause):
        harness_with({"harbor": server})
    wait_for(lambda: set(psutil.Process().children()) <= before)


@pytest.mark.slow
def test_a_real_model_answers_from_a_tool(tmp_path):
    servers = {"harbor": {"command": COMMAND, "tools": ["lookup_berth"]}}
    model = {"source": "HuggingFaceTB/SmolLM3-3B", "name": "m", "context_length": 4096}
    model |= {"executor": {"weights": "int8"}, "middleware": [{"mcp": {"servers": servers}}]}
    (tmp_path / "d.yaml").write_text(json.dumps({"models": [model]}))
    asked = {"model": "m", "temperature": 0}
    question = "At which berth does the ship Aurora lie?"
    with launched(tmp_path, "-c", "d.yaml") as server:
        create = server.client.chat.completions.create
        chunks = create(**asked, messages=[user(question)], reasoning_effort="none", stream=True)
        assert "4172" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        create = server.client.responses.create
        assert "4172" in create(**asked, input=question, reasoning={"effort": "none"}).output_text
