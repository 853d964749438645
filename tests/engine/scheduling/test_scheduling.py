"""The model loop over a fake model whose output depends on all that its cache holds."""

import math
import random

import pytest

from support.engines import generate, request
from support.fake_model import (
    CRASH,
    ECHO,
    NOT_A_NUMBER,
    FixedCosts,
    continuation,
    follower,
    make_engine,
)
from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.engine.speculation.verifier import DraftVerifier


def test_prompts_hold_up_running_streams_only_briefly():
    engine = make_engine(tokens=512)
    engine.scheduler.costs = FixedCosts(per_row=0.0005)
    generate(engine, [request([1] * 300, 4), request([2] * 600, 1)], stagger=1)
    assert [sum(n for _, n in step) for step in engine.runner.steps] == [300, 79, 79, 79, 366]


def test_step_costs_are_learnt():
    costs = StepCosts()
    for rows in [512, 1, 1, 300, 8] * 30:
        costs.observe(rows, math.hypot(0.005, rows * 2e-5))
    assert costs.seconds(1) == pytest.approx(0.005, rel=0.05)
    assert costs.rows_within(0.1) == pytest.approx(5000, rel=0.05)


def test_a_long_prompt_is_cut_so_that_others_keep_decoding():
    engine = make_engine()
    generate(engine, [request([1], 6), request([2] * 70, 1)], stagger=1)
    assert engine.runner.steps[1:4] == [[(0, 1), (1, 31)], [(0, 1), (1, 31)], [(0, 1), (1, 8)]]


def test_choices_of_one_prompt_compute_it_once():
    engine = make_engine(tokens=100)
    results = generate(engine, [request(range(35))] * 3)
    assert engine.runner.steps[0] == [(0, 35), (1, 3), (2, 3)]
    assert [result.steps[0].cached_tokens for result in results] == [0, 32, 32]


def test_a_fully_cached_prompt_still_computes_its_last_block():
    first, second = generate(make_engine(), [request(range(32))] * 2, stagger=20)
    assert (second.steps[0].cached_tokens, second.ids) == (16, first.ids)


def test_prefix_caching_can_be_turned_off():
    results = generate(make_engine(prefix_caching=False), [request(range(40))] * 2, stagger=20)
    assert results[1].steps[0].cached_tokens == 0


def test_an_abort_frees_blocks_at_once_running_or_queued():
    engine = make_engine(sequences=1)
    engine.add(0, request([1] * 20, 100))
    engine.add(1, request([2] * 20, 100))
    engine.step()
    assert engine.scheduler.pool.free == 98
    for sequence_id in (1, 0, 0):
        engine.remove(sequence_id)
    assert (engine.scheduler.pool.free, engine.busy) == (100, False)


def test_stop_tokens_and_limits():
    expected = continuation([1], 3)
    stopped, cut, scored = generate(
        make_engine(),
        [
            request([1], 3, stop_token_ids=frozenset(expected[2:])),
            request([1], 3),
            request([1, 2], 0, prompt_logprobs=1),
        ],
    )
    assert (stopped.ids, stopped.steps[-1].finish_reason) == (expected, "stop")
    assert (cut.ids, cut.steps[-1].finish_reason) == (expected, "length")
    assert (scored.ids, len(scored.steps[0].prompt_logprobs)) == ([], 2)


@pytest.mark.parametrize("poison", [CRASH, NOT_A_NUMBER])
def test_one_bad_sequence_fails_alone(poison):
    engine = make_engine()
    prompts = [[1] * 20, [2] * 40 + [poison], [2] * 40, [3]]
    results = generate(engine, [request(prompt, 20) for prompt in prompts])
    assert results.pop(1).failure
    for result in results:
        assert result.ids == continuation(result.request.token_ids, 20)
    assert engine.scheduler.pool.free == 100


class Gambler:
    """Drafts the right tokens, and then often wrong ones."""

    def __init__(self, rng):
        self.rng = rng

    def draft(self, sequences, room, costs):
        drafts = {}
        for place, each in enumerate(sequences):
            right = continuation(each.tokens, self.rng.randint(0, 20))
            most = min(room, each.request.max_tokens - each.generated - 1)
            drafts[place] = (right + [0] * self.rng.randint(0, 20))[:most]
            room -= len(drafts[place])
        return drafts


def test_a_fault_in_sampling_costs_the_others_no_token(monkeypatch):
    def accept(verifier, token, original=DraftVerifier.accept):
        if verifier.sequence.id == 1 and verifier.sequence.generated == 4:
            raise RuntimeError("fault")
        return original(verifier, token)

    monkeypatch.setattr(DraftVerifier, "accept", accept)
    innocent, faulty = generate(make_engine(), [request([1], 12), request([2], 12)])
    assert faulty.failure
    assert innocent.ids == continuation([1], 12)


def test_accepted_drafts_reach_the_prefix_cache_and_stop_at_a_stop_token():
    engine = make_engine(drafter=Gambler(random.Random(0)))
    expected = continuation([1], 70)
    (whole,) = generate(engine, [request([1], 70)])
    assert len(whole.steps) < 20
    (again,) = generate(engine, [request([1, *expected], 1)])
    assert again.steps[0].cached_tokens == 64
    (stopped,) = generate(engine, [request([1], 70, stop_token_ids=frozenset(expected[4:5]))])
    assert stopped.ids == expected[:5]


def test_lookup_speeds_up_a_copy_and_backs_off_from_bad_drafts():
    def rows_and_steps(prompt):
        engine = make_engine(drafter=Drafter())
        engine.scheduler.costs = FixedCosts(per_row=0.002)
        (result,) = generate(engine, [request(prompt, 200)])
        return sum(
            n for step in engine.runner.steps[-len(result.steps) + 1 :] for _, n in step
        ), len(result.steps)

    rows, steps = rows_and_steps(random.Random(0).choices(range(40), k=1000))
    assert rows < 210
    assert steps > 190
    rows, steps = rows_and_steps([ECHO, *range(30), 0])
    assert steps < 45


@pytest.mark.parametrize("seed", range(40))
def test_any_load_gives_the_same_tokens_and_returns_every_block(seed):
    rng = random.Random(seed)
    blocks, budget = rng.randint(7, 20), rng.choice([1, 5, 16, 64])
    drafter = Gambler(rng) if seed % 2 else None
    engine = make_engine(blocks=blocks, tokens=budget, sequences=rng.randint(1, 8), drafter=drafter)
    stems = [rng.choices(range(40), k=60) for _ in range(2)]
    requests = [
        request(
            rng.choice(stems)[: rng.randint(1, 60)] + rng.choices(range(40), k=rng.randint(0, 9)),
            rng.randint(1, 40),
            prompt_logprobs=rng.choice([None, None, 1]),
        )
        for _ in range(12)
    ]
    for result in generate(engine, requests, stagger=rng.randint(0, 3)):
        prompt = result.request.token_ids
        assert result.ids == continuation(prompt, result.request.max_tokens)
        if result.request.prompt_logprobs:
            best = [token.logprobs.top[0][0] for token in result.steps[0].prompt_logprobs[1:]]
            assert best == [follower(prompt[:end]) for end in range(1, len(prompt))]
    assert engine.scheduler.pool.free == blocks
    assert max(sum(size for _, size in step) for step in engine.runner.steps) <= budget
