"""The real server on the best device there is: a real model, and a random one on the fast path."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
import transformers

from support.gpus import real_model
from support.servers import launched, metric, wait_for

pytestmark = pytest.mark.slow
each_model = pytest.mark.parametrize("model", ["real", "random"])

ON_GPU = torch.cuda.is_available()
FIELDS = {"ship": {"enum": ["brig", "schooner"]}, "moored": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
SCHEMA |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    ignored = shutil.ignore_patterns("*.safetensors", "config.json", ".cache")
    shutil.copytree(real_model(), folder / "random", ignore=ignored)
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 0}
    config = transformers.LlamaConfig(**shape, vocab_size=50304, dtype="bfloat16")
    config.save_pretrained(folder / "random")
    local = {"kind": "local", "kv_cache_memory": "256MiB"}
    real = {"name": "real", "source": real_model(), "executor": local | {"dtype": "float32"}}
    made = {"source": str(folder / "random"), "executor": local | {"weights": "random"}}
    models = [real, made | {"name": "random"}]
    (folder / "models.yaml").write_text(json.dumps({"models": models}))
    with launched(folder, "-c", "models.yaml", path=os.environ.get("PYTHONPATH")) as running:
        yield running


def complete(server, model, **fields):
    response = server.http.post("/v1/completions", json={"model": model} | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def stream(server, model, **fields):
    body = {"model": model, "stream": True} | fields
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200
        for line in response.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))["choices"][0]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_nothing_has_fallen_back_but_the_real_model_from_the_fast_path(server):
    assert server.log.count("Triton kernels") == 2, server.log
    assert metric(server, "engine_fallback", model_name="real", without="fast_path") == 1
    assert metric(server, "engine_fallback") == 1, server.log


def test_streams_side_by_side_equal_whole_replies(server):
    requests = [
        {"prompt": f"On day {day} the ship left " * day, "max_tokens": 24, "seed": day}
        | {"temperature": 0.5 * (day % 2), "top_p": 0.8, "frequency_penalty": 0.2}
        for day in range(1, 17)
    ]

    def streamed(fields):
        return "".join(piece["text"] for piece in stream(server, "real", **fields))

    with ThreadPoolExecutor(len(requests)) as pool:
        together = list(pool.map(streamed, requests))
    alone = [complete(server, "real", **fields)["text"] for fields in requests]
    # Rounding depends on the batch, and may decide a rare token.
    assert sum(a == b != "" for a, b in zip(together, alone, strict=True)) >= 14


@each_model
def test_replies_satisfy_a_schema(server, model):
    def reply(seed):
        return complete(
            server, model, prompt="A ship:", guided_json=SCHEMA, seed=seed, max_tokens=300
        )

    with ThreadPoolExecutor(16) as pool:
        for choice in pool.map(reply, range(16)):
            jsonschema.validate(json.loads(choice["text"]), SCHEMA)


@each_model
def test_a_hang_up_ends_its_sequence_and_the_next_request_runs(server, model):
    def aborted():
        return metric(server, "request_success_total", model_name=model, finished_reason="abort")

    before = aborted()
    pieces = stream(server, model, prompt="Once", max_tokens=2000, ignore_eos=True)
    next(pieces)
    pieces.close()
    wait_for(lambda: aborted() == before + 1)
    wait_for(lambda: metric(server, "kv_cache_usage_perc", model_name=model) == 0)
    choice = complete(server, model, prompt="Once", max_tokens=5, ignore_eos=True)
    assert choice["finish_reason"] == "length"


@each_model
def test_steps_are_counted_and_on_a_gpu_they_overlap(server, model):
    def counts():
        names = ("engine_steps_total", "engine_overlapped_steps_total")
        return torch.tensor([metric(server, name, model_name=model) for name in names])

    before = counts()
    complete(server, model, prompt="Once", max_tokens=300, ignore_eos=True, temperature=1, seed=0)
    steps, overlapped = counts() - before
    assert steps > 50
    assert overlapped / steps >= 0.9 if ON_GPU else overlapped == 0
