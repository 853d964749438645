"""A served model on its own: choices, usage, scores, and what an observer hears."""

import asyncio
from dataclasses import replace

import pytest

from support.models import served
from support.steered import EXECUTOR, HANG
from tokenlane import Completion, Finished, InputRequest, RequestError, ServerError, Text
from tokenlane.pipeline.explain import explain
from tokenlane.pipeline.observer import RequestObserver
from tokenlane.pipeline.request import Sampling
from tokenlane.pipeline.selection import select_model


class Endings(RequestObserver):
    def __init__(self):
        self.reasons = []

    def ended(self, reason, usage, timings, unparsed):
        self.reasons.append(reason)


@pytest.fixture
def model(smol):
    return replace(served(smol, name="m", executor=EXECUTOR), observer=Endings())


def prompt(*ids, **sampling):
    return InputRequest(payload=Completion(prompt=list(ids)), sampling=Sampling(**sampling))


async def finish(model, requests, n=1):
    reply = await model.generate(requests, n)
    try:
        return reply, [(i, event) async for i, events in reply.events() for event in events]
    finally:
        reply.close()


def test_choices_have_their_own_seeds_and_a_prompt_counts_once(model):
    model.executor.script = ["Yes"]
    reply, events = asyncio.run(finish(model, [prompt(5, 6, seed=2**64 - 1), prompt(7)], n=2))
    assert [request.seed for request in model.executor.requests] == [2**64 - 1, 0, None, None]
    assert sorted((i, x.text) for i, x in events if isinstance(x, Text)) == [
        (index, "Yes") for index in range(4)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)
    assert model.observer.reasons == ["stop"] * 4


def test_how_steps_are_cut_changes_nothing(model):
    model.executor.script, results = ["One two three four"], []
    for model.executor.tokens_per_step in (1, 3, 99):
        results.append(asyncio.run(finish(model, [prompt(5, max_tokens=3)]))[1])
    assert results[0] == results[1] == results[2]
    assert isinstance(end := results[0][-1][1], Finished) and end.reason == "length"


def test_one_refused_prompt_starts_none(model):
    with pytest.raises(RequestError, match="context length"):
        asyncio.run(model.generate([prompt(5), prompt(5, max_tokens=10**6)]))
    assert not model.executor.requests


def test_a_failed_choice_ends_the_others(model):
    model.executor.earlier_scripts = [[HANG], ["a", ServerError("Lost.")]]
    with pytest.raises(ServerError, match="Lost"):
        asyncio.run(finish(model, [prompt(5)], n=2))
    assert (model.observer.reasons, model.executor.aborts) == (["error", "abort"], 2)


def test_preparing_and_explaining_ask_nothing_of_the_executor(model):
    """`render` never starts one, and a plugin's may know nothing until then."""
    without = replace(model, executor=None)
    without.prepare(request := prompt(5, 6))
    assert request.token_ids == explain(without, prompt(5, 6))["token_ids"] == [5, 6]


def test_scores_pass_by_the_output_chain(model):
    without = replace(model, output=None)
    request = prompt(5, max_tokens=1, ignore_eos=True, logprobs=0, label_token_ids=[9])
    assert asyncio.run(without.score([request]))[0] == [[-1.0]]


def test_a_model_is_chosen_by_name_or_as_the_only_one_for_its_task(model):
    embedder = replace(model, name="e", info=replace(model.info, task="embed"))
    assert select_model([embedder, model], None, "generate") is model
    assert select_model([embedder, model], "e") is embedder
    for name, task, status in ((None, None, 400), ("e", "generate", 400), ("x", None, 404)):
        with pytest.raises(RequestError) as refusal:
            select_model([embedder, model], name, task)
        assert (refusal.value.status, refusal.value.param) == (status, "model")
