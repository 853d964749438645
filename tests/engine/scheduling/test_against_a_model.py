"""The scheduler and the cache under random work, beside plain models of what they must do."""

import random
from collections import Counter

import pytest

from support.engines import request
from support.fake_model import continuation, make_engine
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool
from tokenlane.pipeline.share import Share


@pytest.mark.parametrize("seed", range(10))
def test_the_pool_evicts_the_least_recently_freed_and_only_when_it_must(seed):
    rng, pool = random.Random(seed), BlockPool(6)
    holders, keys, cached = Counter(), {}, []  # by block; by block; the free that have a key
    for _ in range(300):
        action, key = rng.randrange(4), bytes([rng.randrange(12)])
        known = [block for block, each in keys.items() if each == key]
        assert pool.find([key]) == known
        if action == 0 and len(holders) < 6:
            block = pool.take()
            if len(holders) + len(cached) == 6:
                assert block == cached.pop(0)
                del keys[block]
            assert block not in holders and block not in keys
            holders[block] = 1
        elif action == 1 and (unnamed := sorted(holders.keys() - keys.keys())):
            pool.publish(unnamed[0], key)
            keys |= {} if known else {unnamed[0]: key}
        elif action == 2 and known:
            pool.share(known[0])
            holders.update(known)
            cached = [block for block in cached if block != known[0]]
        elif action == 3 and holders:
            pool.release([block := rng.choice(sorted(holders))])
            holders -= Counter([block])
            cached += [block] * (block in keys and block not in holders)
        assert pool.free == 6 - len(holders)


def random_request(rng):
    stem = random.Random(rng.randrange(3)).choices(range(40), k=rng.choice([0, 20, 40]))
    tenant = rng.choice("abc")
    share = Share(tenant, {"c": 4}.get(tenant, 1), rng.choice([0, 0, -1, 1]), rng.random() < 0.2)
    tokens = stem + rng.choices(range(40), k=rng.randint(1, 30))
    return request(tokens, rng.randint(1, 25), share=share, cache_salt=tenant)


def whole_blocks(each, tokens):
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    return {(each.cache_salt, *tokens[:end]) for end in ends}


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(x, marks=pytest.mark.slow) for x in range(24, 1000))]
)
def test_each_request_gets_its_own_tokens_within_every_budget(seed):
    rng, ample = random.Random(seed), seed % 3 == 0
    blocks, places = (10_000, 40) if ample else (rng.randint(6, 30), rng.randint(1, 8))
    engine = make_engine(
        blocks, tokens=40 if ample else rng.choice([8, 32, 100]), sequences=places, overlap=seed % 2
    )
    scheduler, requests, got, aborted = engine.scheduler, [], [], set()
    computed, known_on_arrival = set(), []  # prefixes, each with its salt
    for turn in range(3000):
        if turn < 100 and rng.random() < 0.3:
            engine.add(len(requests), each := random_request(rng))
            requests.append(each)
            got.append([])
            known_on_arrival.append(len(whole_blocks(each, each.token_ids[:-1]) & computed))
        if turn < 100 and requests and rng.random() < 0.05:
            engine.remove(number := rng.randrange(len(requests)))
            aborted.add(number)
        if turn >= 100 and not engine.busy:
            break
        outputs = engine.step()
        assert not outputs.failures
        for number, step in outputs.steps:
            each, first = requests[number], not got[number]
            got[number] += [token.id for token in step.tokens]
            computed |= whole_blocks(each, [*each.token_ids, *got[number]][:-1])
            if first:
                others = (x for n, x in enumerate(requests) if n != number)
                shared = set().union(*(whole_blocks(x, x.token_ids) for x in others))
                possible = len(whole_blocks(each, each.token_ids[:-1]) & shared)
                least = known_on_arrival[number] if ample else 0
                assert least <= step.cached_tokens / BLOCK_TOKENS <= possible
        running = [x for lane in scheduler.queue.lanes for x in lane.running]
        assert len({x.index for x in running}) == len(running) <= places
        assert scheduler.pool.free == blocks - len({block for x in running for block in x.blocks})
    assert (engine.busy, scheduler.pool.free, list(scheduler.queue.lanes)) == (False, blocks, [])
    assert max(sum(dict(step).values()) for step in engine.runner.steps) <= scheduler.budget.tokens
    for number, (each, tokens) in enumerate(zip(requests, got, strict=True)):
        wanted = len(tokens) if number in aborted else each.max_tokens
        assert tokens == continuation(each.token_ids, wanted)
