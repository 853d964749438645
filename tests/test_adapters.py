"""Adapters in a deployment, as operators list them and clients name them."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from support.adapters import save_adapter
from support.conversations import user
from support.engines import save_tiny
from support.servers import in_thread, launched
from support.upstreams import NAME, Sglang, Vllm
from tokenlane.cli import main
from tokenlane.deployment import load_deployment
from tokenlane.wiring import build_models

DEPLOYMENT = "models: [{source: base, adapters: {sql: sql, poems: ./poems}}]"


@pytest.fixture(scope="module")
def folder(smol, tmp_path_factory):
    """With each name's first token for the prompt [5, 6, 7], and that token's logprob."""
    root = tmp_path_factory.mktemp("adapters")
    models = {"base": save_tiny(root / "base", "llama", vocab_size=smol.vocab_size)}
    AutoTokenizer.from_pretrained(smol.folder).save_pretrained(root / "base")
    models |= {name: save_adapter(root / name, models["base"]) for name in ("sql", "poems")}
    (root / "d.yaml").write_text(DEPLOYMENT)
    with torch.no_grad():
        logits = {name: x(torch.tensor([[5, 6, 7]])).logits[0, -1] for name, x in models.items()}
    return root, {name: x.log_softmax(0).max().item() for name, x in logits.items()}


@pytest.fixture(scope="module")
def server(folder):
    with launched(folder[0], "-c", "d.yaml") as running:
        yield running


def complete(server, **fields):
    body = {"prompt": [5, 6, 7], "max_tokens": 1, "temperature": 0, "logprobs": 0}
    return server.http.post("/v1/completions", json=body | fields)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "base"),
        ({"model": "sql"}, "sql"),
        ({"model": "base", "lora_path": "poems"}, "poems"),
        ({"lora_path": "sql"}, "sql"),
        ({"model": "sql", "lora_path": "sql"}, "sql"),
    ],
)
def test_a_request_names_its_adapter(server, folder, fields, name):
    reply = complete(server, **fields).json()
    (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert (reply["model"], logprob) == (name, pytest.approx(folder[1][name], abs=0.02))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [user("Hi")], "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}),
    ],
)
def test_every_route_takes_it(server, route, body):
    assert server.http.post(route, json=body | {"lora_path": "sql"}).json()["model"] == "sql"


def test_a_request_can_name_no_file(server, folder):
    for fields in ({"lora_path": str(folder[0] / "sql")}, {"model": "poems", "lora_path": "sql"}):
        reply = complete(server, **fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "lora_path")
    assert complete(server, model=str(folder[0] / "sql")).status_code == 404


def test_they_are_listed(server, folder, capsys):
    cards = server.http.get("/v1/models").json()["data"]
    assert {x["id"]: x.get("parent") for x in cards} == {
        "base": None,
        "sql": "base",
        "poems": "base",
    }
    assert main(["check", "-c", str(folder[0] / "d.yaml"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["models"][0]["adapters"] == ["sql", "poems"]


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("adapters: {base: sql}", "two models are called `base`"),
        ("adapters: {sql: }", "needs a folder or a hub id"),
        ("adapters: {sql: base}", "no readable adapter_config.json"),
        (
            "adapters: {sql: }, executor: {kind: llamacpp, url: 'http://127.0.0.1:1'}",
            "takes no adapters",
        ),
    ],
)
def test_a_faulty_entry_shows_in_check(folder, capsys, entry, said):
    (file := folder[0] / "faulty.yaml").write_text(f"models: [{{source: base, {entry}}}]")
    assert main(["check", "-c", str(file)])
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("engine", "field"), [(Vllm, "model"), (Sglang, "lora_path")])
def test_a_remote_engine_gets_the_name(smol, tmp_path, engine, field):
    with engine(smol) as upstream:
        entry = {"source": smol.source, "adapters": {"sql": None}, "executor": upstream.executor}
        (file := tmp_path / "d.yaml").write_text(json.dumps({"models": [entry]}))
        with in_thread(*build_models(load_deployment(file)), start=True) as server:
            for name in ("sql", None):
                assert complete(server, lora_path=name, logprobs=None).status_code == 200
                assert upstream.bodies[-1].get(field) == (name or {"model": NAME}.get(field))
