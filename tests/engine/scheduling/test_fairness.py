"""Sharing one engine between tenants, priorities and background work."""

import random
from collections import Counter
from itertools import count

import pytest

from support.engines import generate, request
from support.fake_model import FixedCosts, make_engine
from tokenlane.pipeline.share import Share

FLOOD, OTHER = Share("flood"), Share("other")


def prompt(seed, length):
    return random.Random(seed).choices(range(40), k=length)


def steps_until_a_token(engine, sequence_id):
    return next(n for n in range(1, 5000) if sequence_id in dict(engine.step().steps))


@pytest.mark.parametrize("after", [1, 2, 10, 40])
@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"sequences": 32, "blocks": 1000}, 20),
        ({"sequences": 32, "blocks": 40}, 20),
        ({"sequences": 32, "blocks": 1000}, 3000),
        ({"sequences": 2}, 20),
        ({"sequences": 32, "blocks": 1000, "tokens": 32}, 20),
    ],
    ids=["places", "blocks", "long prompts", "two places", "no spare token"],
)
def test_a_short_request_passes_a_flood(settings, length, after):
    engine = make_engine(**{"tokens": 128} | settings)
    engine.scheduler.costs = FixedCosts(per_row=0.01)
    for number in range(100):
        engine.add(number, request(prompt(number // 25, length), 100, share=FLOOD))
    for _ in range(after):
        engine.step()
    short = 1 if "tokens" in settings else 30
    engine.add(100, request(prompt(9, short), 4, share=OTHER))
    assert steps_until_a_token(engine, 100) <= 2


def test_a_flood_does_not_lengthen_the_step_of_anothers_first_token():
    engine = make_engine(blocks=1000, tokens=128, sequences=64)
    engine.scheduler.costs = FixedCosts(per_row=0.01)
    for number in range(100):
        engine.add(number, request(prompt(number, 16), 8, share=FLOOD))
    for _ in range(10):
        engine.step()
    engine.add(100, request(prompt(100, 30), 4, share=OTHER))
    engine.step()
    assert [rows for _, rows in engine.runner.steps[-1] if rows > 1] == [30]


@pytest.mark.parametrize("weight", [1, 3])
def test_busy_tenants_are_served_tokens_by_weight_whatever_their_requests_are_like(weight):
    engine, served, numbers = make_engine(blocks=1000), Counter(), count()
    kinds = {Share("reads", weight): (60, 3), Share("writes"): (3, 40)}
    owners = {}
    for share, (length, tokens) in kinds.items():
        for _ in range(200):
            owners[number := next(numbers)] = share
            engine.add(number, request(prompt(number, length), tokens, share=share))
    tokens = Counter(number for _ in range(500) for number, _ in engine.step().steps)
    for number, generated in tokens.items():
        served[owners[number].tenant] += kinds[owners[number]][0] + generated - 1
    assert served["reads"] / served["writes"] == pytest.approx(weight, rel=0.15)
    computed = sum(sum(dict(step).values()) for step in engine.runner.steps)
    assert computed < 1.05 * served.total()


def test_being_idle_earns_no_credit():
    engine = make_engine(sequences=1)
    for number in range(40):
        engine.add(number, request(prompt(number, 5), 5, share=FLOOD))
    for _ in range(100):
        engine.step()
    for number in range(40, 60):
        engine.add(number, request(prompt(number, 5), 5, share=OTHER))
    turns = Counter(number >= 40 for _ in range(100) for number, _ in engine.step().steps)
    assert abs(turns[True] - turns[False]) <= 10


def test_a_bystanders_stream_gives_a_newcomer_no_credit():
    engine = make_engine(sequences=4, blocks=1000)
    engine.add(1000, request([1], 1000, share=Share("bystander")))
    for number in range(400):
        while number == 200 and len(engine.runner.steps) < 200:
            engine.step()
        engine.add(number, request(prompt(number, 5), 5, share=OTHER if number >= 200 else FLOOD))
    turns = Counter(number // 200 for _ in range(60) for number, _ in engine.step().steps)
    assert abs(turns[0] - turns[1]) <= 20


@pytest.mark.parametrize("flood", [3, 100], ids=["takes the places", "has more waiting"])
def test_what_was_served_while_nobody_waited_is_no_debt(flood):
    engine = make_engine(sequences=4, blocks=1000, tokens=128)
    engine.add(1000, request([1], 1000, share=Share("bystander")))
    engine.add(1001, request(prompt(0, 2500), 1, share=OTHER))
    steps_until_a_token(engine, 1001)
    for number in range(flood):
        engine.add(number, request(prompt(number, 5), 400, share=FLOOD))
    for _ in range(5):
        engine.step()
    engine.add(1002, request([2], 1, share=OTHER))
    assert steps_until_a_token(engine, 1002) <= 2


def test_one_short_prompt_after_another_does_not_starve_a_long_one():
    engine = make_engine(blocks=1000, tokens=64)
    engine.add(0, request(prompt(0, 640), 1, share=OTHER))
    for number in range(1, 25):
        if not any(lane.waiting for lane in engine.scheduler.queue.lanes):
            engine.add(number, request(prompt(number, 64), 1, share=FLOOD))
        engine.step()
    assert sum(dict(step).get(0, 0) for step in engine.runner.steps) == 640


@pytest.mark.parametrize("weight", [1, 3])
def test_coming_first_with_long_replies_keeps_no_larger_share_of_places(weight):
    engine = make_engine(sequences=12, blocks=2000)
    for number in range(80):
        share = Share("later", weight) if number >= 40 else FLOOD
        engine.add(number, request(prompt(number, 5), 1000, share=share))
        for _ in range(10 * (number == 39)):
            engine.step()
    for _ in range(200):
        engine.step()
    turns = Counter(number >= 40 for _ in range(300) for number, _ in engine.step().steps)
    assert turns[True] / turns[False] == pytest.approx(weight, rel=0.15)


def test_when_blocks_run_out_the_tenant_with_most_gives_way():
    engine = make_engine(blocks=12)
    flood = [request(prompt(n, 10), 60, share=FLOOD) for n in range(4)]
    generate(engine, [*flood, request(prompt(9, 10), 40, share=OTHER)], stagger=1)
    assert engine.scheduler.preemptions
    assert sum(dict(step).get(4, 0) for step in engine.runner.steps) == 10 + 39


def test_priority_orders_one_tenants_work_and_no_others():
    engine = make_engine(sequences=1)
    shares = [Share("a", priority=x) for x in (0, 5, -1, 0, -9)] + [Share("b", priority=99)]
    generate(engine, [request(prompt(n, 2), 1, share=x) for n, x in enumerate(shares)])
    assert [step[0][0] for step in engine.runner.steps] == [4, 5, 2, 0, 3, 1]


def test_an_urgent_request_preempts_its_tenants_own():
    engine = make_engine(sequences=1)
    engine.add(0, request([1], 100))
    engine.step()
    engine.add(1, request([2], 1, share=Share(priority=-1)))
    assert steps_until_a_token(engine, 1) == 1


@pytest.mark.parametrize("scarce", [{"sequences": 4}, {"blocks": 8}, {"tokens": 8}])
def test_a_live_request_goes_before_background_work(scarce):
    engine = make_engine(**scarce)
    engine.scheduler.costs = FixedCosts(per_row=0.01)
    for number in range(10):
        engine.add(number, request([number] * 20, 10, share=Share(background=True)))
    for _ in range(4):
        engine.step()
    engine.add(10, request([10] * 5, 4))
    for _ in range(4):
        assert 10 in dict(engine.step().steps)
    seconds = engine.scheduler.costs.seconds
    assert all(seconds(sum(dict(x).values())) < 1.2 * seconds(1) for x in engine.runner.steps[-3:])


def test_background_work_goes_on_beside_a_live_request():
    engine = make_engine()
    generate(engine, [request([1], 40), request([2] * 20, 5, share=Share(background=True))])
    assert engine.runner.steps[-1] == [(0, 1)]


def test_a_prompt_that_does_not_fit_holds_up_nobody_and_still_gets_its_turn():
    engine = make_engine(blocks=100, tokens=512)
    engine.add(0, request(prompt(0, 500), 1000, share=Share("a")))
    engine.add(1, request(prompt(1, 5), 100, share=Share("batch", background=True)))
    for _ in range(3):
        engine.step()
    engine.add(2, request(prompt(2, 1200), 1, share=Share("b")))
    engine.step()
    engine.add(3, request(prompt(3, 5), 1, share=Share("c")))
    assert dict(engine.step().steps).keys() >= {0, 3}
    assert dict(engine.step().steps).keys() == {0, 1}
    for number in range(4, 300):  # Small ones never stop coming.
        engine.add(number, request(prompt(number, 200), 30, share=Share("a")))
    assert steps_until_a_token(engine, 2) < 200


def test_tenants_take_turns_at_a_single_place():
    engine = make_engine(sequences=1)
    engine.add(0, request([1], 1500, share=FLOOD))
    engine.step()
    engine.add(1, request([2], 1, share=OTHER))
    assert steps_until_a_token(engine, 1) < 300
