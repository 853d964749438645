"""`default` in a chain, routes that are off, and what `check` says about both."""

import json
from importlib import metadata

import pytest

from support.conversations import user
from support.models import SMOL, served
from support.servers import in_thread
from support.steered import EXECUTOR
from tokenlane import ConfigError
from tokenlane.cli import main

USUAL = ["normalize_text", "describe_schema", "adapt_history", "describe_tools"]
OUTPUT = ["detokenize", "split_reasoning", "parse_tools"]
OWN, GATE = "support.plugins:Trouble", "support.plugins:Gate"


def names(chain):
    return [name for name, _ in chain.steps]


@pytest.mark.parametrize(
    ("written", "messages"),
    [
        (["default"], USUAL),
        ([OWN, "default"], [OWN, *USUAL]),
        (["default", OWN], [*USUAL, OWN]),
        ([{"tokenize": {"cache_memory": "1MiB"}}, "default", "normalize_text"], USUAL),
    ],
)
def test_in_an_input_chain(smol, written, messages):
    chain = served(smol, input={"chat": written}).input["chat"]
    assert names(chain) == ["read_files", *messages, "chat_template", "tokenize"]


def test_in_the_output_chain(smol):
    assert names(served(smol, output=[GATE, "default"]).output) == [*OUTPUT, GATE, "stop_strings"]
    model = served(smol, output=["default", GATE, {"parse_tools": {"format": "pythonic"}}])
    assert names(model.output) == [*OUTPUT, "stop_strings", GATE]
    assert model.info.tool_format == "pythonic"
    with pytest.raises(ConfigError, match="once in a chain"):
        served(smol, output=["default", "default"])


def test_raw_prompts_can_be_turned_off(smol):
    with in_thread(served(smol, executor=EXECUTOR, input={"completion": False})) as server:
        score = {"query": "a", "items": ["b"], "label_token_ids": [5]}
        for route, body in (("/v1/completions", {"prompt": "a"}), ("/v1/score", score)):
            assert "`input.completion` is off" in server.http.post(route, json=body).text
        assert server.http.post("/v1/chat/completions", json={"messages": [user("a")]}).is_success
        assert server.http.get("/version").json() == {"version": metadata.version("tokenlane")}


@pytest.mark.parametrize(
    ("entry", "evaded"),
    [
        ({"input": {"chat": [OWN, "default"]}}, [OWN]),
        ({"input": {"chat": [{"system_prompt": {"text": "a"}}, "default"]}}, ["system_prompt"]),
        ({"middleware": ["support.middleware:ChatsOnly"]}, ["support.middleware:ChatsOnly"]),
        ({"middleware": ["support.middleware:PassOn", "retry"]}, []),
        ({"input": {"chat": [OWN, "default"], "completion": [OWN, "default"]}}, []),
        ({"input": {"chat": [OWN, "default"], "completion": False}}, []),
    ],
)
def test_check_warns_of_a_way_around(smol, tmp_path, capsys, entry, evaded):
    (file := tmp_path / "d.yaml").write_text(json.dumps({"models": [{"source": SMOL} | entry]}))
    assert main(["check", "-c", str(file), "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["models"]
    assert [warning.split("`")[1] for warning in report["warnings"]] == evaded
