"""Requests that an engine would refuse or die of, and engines behind routers."""

import asyncio
import math
from dataclasses import replace

import pytest

from support.models import served, started
from support.servers import in_thread, wait_for
from support.upstreams import CONTEXT, HANG, NAME, Sglang, Vllm
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.executor import GenerationRequest

both = pytest.mark.parametrize("pair", [Vllm, Sglang], indirect=True)
only_vllm = pytest.mark.parametrize("pair", [Vllm], indirect=True)


@pytest.fixture(scope="module")
def pair(request, smol):
    with request.param(smol) as upstream:
        upstream.routed = True
        with in_thread(served(smol, name="m", executor=upstream.executor), start=True) as server:
            yield upstream, server


@pytest.fixture
def upstream(pair):
    pair[0].reset()
    pair[0].routed = True
    yield pair[0]
    assert pair[0].killed_by is None


@pytest.fixture
def server(pair, upstream):
    return pair[1]


def complete(server, **fields):
    return server.client.completions.create(model="m", prompt="a", extra_body=fields).choices[0]


def refused(server, **fields):
    reply = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert reply.status_code == 400
    return reply.json()["error"]["param"]


def sent(upstream):
    return upstream.bodies[-1]["sampling_params"]


@only_vllm
def test_biases_work_up_to_the_size_of_vllms_table(upstream, server):
    biases = {str(token_id): -1 for token_id in range(1024)}
    assert complete(server, logit_bias=biases | {"5000": 0}).text == "Hello."
    assert sent(upstream)["logit_bias"] == biases
    assert refused(server, logit_bias=biases | {"5000": 1}, stream=True) == "logit_bias"
    assert len(upstream.bodies) == 1


@both
def test_any_number_of_stop_ids_holds(upstream, server):
    upstream.script = ["one", 3999, "two", HANG]
    stopped = complete(server, stop_token_ids=list(range(3000, 4000)))
    assert (stopped.text, stopped.finish_reason) == ("one", "stop")
    wait_for(lambda: upstream.aborts == (upstream.kind == "vllm"))


@only_vllm
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_min_tokens_needs_every_stop_id_at_the_engine(upstream, server, ignore_eos):
    fields = {"min_tokens": 1, "max_tokens": 2, "ignore_eos": ignore_eos}
    assert complete(server, stop_token_ids=list(range(3000, 3127)), **fields).text == "Hello."
    assert set(sent(upstream)["stop_token_ids"]) >= set(range(3000, 3127))
    assert refused(server, stop_token_ids=list(range(3000, 3128)), **fields) == "stop_token_ids"


@both
def test_extreme_sampling_values_stay_within_fp32(upstream, server):
    assert complete(server, repetition_penalty=1e-300, temperature=1e-300).text == "Hello."
    assert sent(upstream)["temperature"] == 0
    if upstream.kind == "vllm":
        assert complete(server, repetition_penalty=1e300).text == "Hello."


@both
@pytest.mark.parametrize("count", [20, 21, 65])
def test_any_number_of_labels_is_scored(upstream, server, count):
    labels = [*range(300 + count, 300, -1), 301]
    body = {"query": "one", "items": [" two", " three"], "label_token_ids": labels}
    reply = server.http.post("/v1/score", json=body).json()
    assert reply["scores"] == [pytest.approx([math.exp(-i / 100) for i in labels])] * 2
    assert reply["usage"]["prompt_tokens"] == 4
    assert len(upstream.bodies) == 2 * (math.ceil(count / 20) if upstream.kind == "vllm" else 1)


@only_vllm
def test_a_round_that_fails_fails_the_scores(upstream, server):
    upstream.earlier = [["a"], [upstream.error(400, "no more")]]
    body = {"query": "a", "items": ["b"], "label_token_ids": list(range(300, 400))}
    reply = server.http.post("/v1/score", json=body)
    assert (reply.status_code, len(upstream.bodies)) == (400, 2) and "no more" in reply.text


@pytest.mark.parametrize(
    "pair", [pytest.param(kind, marks=pytest.mark.slow) for kind in (Vllm, Sglang)], indirect=True
)
def test_a_reply_ends_with_its_grammar_under_ignore_eos(upstream, server):
    upstream.script = ["yes", 2, " and on", HANG]
    choice = complete(server, ignore_eos=True, structured_outputs={"choice": ["yes", "no"]})
    assert (choice.text, choice.finish_reason) == ("yes", "stop")
    assert sent(upstream)["logit_bias"] == {"2": -100} and not sent(upstream)["ignore_eos"]


@pytest.mark.parametrize("pair", [Sglang], indirect=True)
def test_sglang_is_never_left_without_a_token(server):
    with pytest.raises(RequestError, match="`min_tokens`"):
        server.executor.body(GenerationRequest(token_ids=(1,), max_tokens=9, min_tokens=5), "a tag")


def test_sglang_generates_nothing_for_its_health(smol):
    with Sglang(smol) as upstream:
        assert started(smol, **upstream.executor)
        assert upstream.health_checks and (upstream.health_tokens, len(upstream.bodies)) == (0, 1)
        upstream.health = 503
        assert not started(smol, **upstream.executor)


@both
def test_the_engines_name_for_the_model_is_sent(upstream, smol):
    async def is_up(executor):
        try:
            await executor.start()
            return executor.healthy
        finally:
            await executor.stop()

    def name(cards, **options):
        upstream.cards = [{"max_model_len": CONTEXT} | card for card in cards]
        assert asyncio.run(is_up(served(smol, executor=upstream.executor | options).executor))
        return upstream.bodies[-1]["model"]

    first, second = {"id": "a", "root": "/a"}, {"id": "b", "root": "/b"}
    assert name([{"id": "lora", "parent": "a"}, first, first | {"id": "alias"}]) == "a"
    assert name([first, {"id": smol.source}]) == smol.source
    assert name([first, second | {"root": smol.source}]) == "b"
    assert name([first, second], model="b") == "b"
    with pytest.raises(ConfigError, match=r"several models \(`a`, `b`\)"):
        name([first, second])
    with pytest.raises(ConfigError, match="no model `c`"):
        name([first, second], model="c")
    upstream.cards = []  # A router whose engines are still starting is waited for.
    assert not started(smol, **upstream.executor)


def test_an_adapter_that_the_engine_lacks_does_not_take_the_model_down(smol):
    with Vllm(smol) as upstream:
        model = served(smol, name="m", executor=upstream.executor)
        with in_thread(model, replace(model, name="gone", base="m"), start=True) as server:
            reply = server.http.post("/v1/completions", json={"model": "gone", "prompt": "a"})
            assert reply.status_code == 502 and "no model `gone`" in reply.text
            assert complete(server).text == "Hello."
    assert [body["model"] for body in upstream.bodies] == [NAME, NAME]
