"""The deployment file, shared models, worker processes, and the commands that show things."""

import json
from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import jsonschema
import psutil
import pytest
import yaml

from support.conversations import user
from support.models import THINKING_TEMPLATE
from support.paths import ROOT
from support.servers import launched, wait_for
from support.steered import EXECUTOR
from tokenlane.apis.http.body import parse_fields
from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.apis.openai.responses.items import read_items
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.request import read_body
from tokenlane.apis.openai.store.chains import extend
from tokenlane.cli import main
from tokenlane.deployment import load_deployment
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.preprocess_pool import PreprocessPool
from tokenlane.wiring import build_models, read_models


@pytest.fixture
def read(tmp_path):
    def reading(text, encoding="utf-8"):
        (tmp_path / "d.yaml").write_bytes(text.encode(encoding))
        return load_deployment(tmp_path / "d.yaml")

    return reading


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_and_variables(read, monkeypatch, encoding):
    monkeypatch.setenv("PORT", "9000")
    monkeypatch.setenv("NAME", "a: {b}")
    text = "server: {port: ${PORT}}  # ${UNSET}\r\n"
    text += "models:\r\n- source: ${UNSET:-é}\r\n  name: $${x}${NAME}\r\n"
    deployment = read(text, encoding)
    assert (deployment.server.port, deployment.models[0].source, deployment.models[0].name) == (
        9000,
        "é",
        "${x}a: {b}",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "models:\n- source: a\n  source: b",
            r"line 3, `models\[0\].source`: a duplicate of the key on line 2",
        ),
        ("\nserver: {prot: 1}", r"line 2, `server.prot`: .*did you mean `port`"),
        ("models:\n- {source: a, task: embedd}", "line 2, .*did you mean `embed`"),
        ("models:\n- source: a\n  output:\n  - parse_tools:\n    format: a", "indent its options"),
        ("server: {inspect: !!bool maybe}", "a value cannot be read"),
        ("model: []", "did you mean `models`"),
        ("server:\n  port: many", "line 2, `server.port`: Expected `int`"),
        ("models:\n- name: a", r"line 2, `models\[0\]`: .*`source`"),
        ("models:\n- source: ${UNSET}", "line 2, .*UNSET is not set"),
        ("models:\n\t- source: a", "line 2: "),
        ("store: {url: mysql://a}", "`store.url` must be"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_cause(read, text, message):
    with pytest.raises(ConfigError, match=rf"d\.yaml.*{message}"):
        read(text)


def test_the_schema_and_the_list_of_processors(capsys):
    assert main(["check", "--schema"]) == 0
    validator = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    for file in (ROOT / "configs").glob("*.yaml"):
        validator.validate(yaml.safe_load(file.read_text()))
    validator.validate({"server": {"port": "${PORT:-8000}"}})
    for step in ("detokenise", "system_prompt", {"parse_tools": {"formt": "a"}}):
        assert not validator.is_valid({"models": [{"source": "a", "output": [step]}]})
    assert main(["processors"]) == 0
    listing = "system_prompt  (input, stage messages)\n"
    listing += "    Gives every chat a system prompt.\n    text: required"
    assert listing in capsys.readouterr().out


@pytest.mark.parametrize(
    "keys", ["api_keys: [*SECRET]", "api_keys: [!SECRET a]", "api_keys:SECRET"]
)
def test_a_mistyped_key_is_not_printed(read, keys):
    with pytest.raises(ConfigError, match="line 2") as fault:
        read(f"models: [{{source: a}}]\nserver: {{{keys}}}")
    assert "SECRET" not in str(fault.value)


def test_names_share_a_model_and_a_dead_worker_is_replaced(smol, tmp_path):
    chain = [
        "support.plugins:Trouble",
        {"system_prompt": {"text": "Be a pirate."}},
        "chat_template",
        "tokenize",
    ]
    models = [
        {"source": str(smol.folder), "name": "plain"},
        {"source": str(smol.folder), "name": "pirate", "input": {"chat": chain}},
    ]
    (tmp_path / "d.yaml").write_text(json.dumps({"preprocess": {"workers": 1}, "models": models}))
    with launched(tmp_path, "-c", "d.yaml") as server:

        def ask(model, **fields):
            return server.http.post(
                "/v1/chat/completions",
                json={"model": model, "messages": [user("a")], "max_tokens": 1, **fields},
            )

        assert server.log.count("runs on") == 1
        assert (
            len({ask(name).json()["usage"]["prompt_tokens"] for name in ("plain", "pirate")}) == 2
        )
        assert ask("pirate", trouble=1).json()["error"]["param"] == "trouble"
        assert ask("pirate", trouble="deny").status_code == 403
        assert "state['f']" in ask("pirate", trouble="state").text
        assert "SystemExit" in ask("pirate", trouble="exit").text
        assert "has died" in ask("pirate", trouble="die").text
        assert ask("pirate").status_code == 200
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_for(
            lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children)
        )


def test_processes_and_threads_give_the_same_generation_requests(read, smol, tmp_path):
    (tmp_path / "t.jinja").write_text(THINKING_TEMPLATE)
    entry = {"source": str(smol.folder), "chat_template": "t.jinja", "executor": EXECUTOR}
    deployment = read(json.dumps({"preprocess": {"workers": 1}, "models": [entry]}))
    (threaded,) = build_models(deployment)

    def outcome(model, request):
        try:
            return model._resolve(request := deepcopy(request), None), request.reasoning
        except RequestError as error:
            return str(error), error.param

    compared = 0
    with closing(PreprocessPool(deployment, read_models(deployment))) as pool:
        pool.start()
        for file in (ROOT / "tests/data/client_requests").glob("*.json"):
            recorded = json.loads(file.read_text())
            fields = parse_fields(json.dumps(recorded["body"]).encode())
            if "chat" in recorded["path"]:
                request = read_chat(fields)[1]
            elif "responses" in recorded["path"]:
                items = [
                    item for item in read_items(fields["input"]) if item["type"] != "item_reference"
                ]
                request = ResponseJob(
                    threaded, read_body(fields), fields, extend([], items), None
                ).request
            else:
                continue
            assert outcome(replace(threaded, preprocess=pool.prepare), request) == outcome(
                threaded, request
            )
            compared += 1

        long = read_chat({"messages": [user("a")]})[1]
        long.state |= {"long": (data := bytes(range(251)) * 70_000), "itself": long.state}
        pool.prepare(threaded.name, long)  # It comes back in two pieces.
        assert long.token_ids and long.state["long"] == data and long.state["itself"] is long.state
    assert compared > 40
