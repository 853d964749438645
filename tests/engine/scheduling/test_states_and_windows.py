"""Snapshots and windows, over a fake model that reads every kind of cache as the kernels would."""

import random
import zlib

import pytest
import torch

from support.engines import generate, request
from tokenlane.engine.sampling.sampler import HostSampler
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.states import StateSlots
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.scheduling.windows import WindowBlocks, most_window_blocks
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.engine.worker.loop import Engine

WINDOW, TURN_END, STEP = 21, 9, 40


def follower(history):
    """It often repeats itself, so that drafts are made, and both kept and rejected."""
    mixed = zlib.crc32(bytes(history))
    return history[-5] if len(history) > 5 and mixed % 8 else mixed % 7


class FakeModel:
    def __init__(self, recurrent):
        self.states, self.windows, self.recurrent = {}, {}, recurrent

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def forward(self, chunks):
        rows = [torch.zeros(0, 10)]
        histories = [[*x.history[: x.start], *x.token_ids] for x in chunks]
        for chunk, history in zip(chunks, histories, strict=True):
            for at in range(chunk.start, chunk.end) if chunk.window_blocks else ():
                self.windows[self.slot(chunk, at)] = history[: at + 1]
        for chunk, history in zip(chunks, histories, strict=True):
            if chunk.window_blocks:
                for at in range(max(chunk.start + 1 - WINDOW, 0), chunk.end):
                    assert self.windows[self.slot(chunk, at)] == history[: at + 1]
            if self.recurrent:
                assert not chunk.start or self.states[chunk.state] == history[: chunk.start]
                self.states[chunk.state] = history
            for end in range(chunk.end - chunk.logit_rows + 1, chunk.end + 1):
                rows.append(torch.eye(10)[None, follower(history[:end])])
        return torch.cat(rows)

    @staticmethod
    def slot(chunk, position):
        return chunk.window_blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS


def make_engine(blocks=200, states=0, window_blocks=0):
    model = FakeModel(recurrent=bool(states))
    scheduler = Scheduler(
        BlockPool(blocks),
        Budget(tokens=STEP, sequences=8, logit_rows=16),
        drafter=None if states else Drafter(),
        windows=WindowBlocks(BlockPool(window_blocks), WINDOW, STEP) if window_blocks else None,
        states=StateSlots(BlockPool(states), model.copy_state, [TURN_END]) if states else None,
    )
    return Engine(model, scheduler, HostSampler())


def words(seed, count):
    return random.Random(seed).choices(range(7), k=count)


def cached(engine, *prompts, max_tokens=4):
    results = [generate(engine, [request(prompt, max_tokens)])[0] for prompt in prompts]
    assert not any(result.failure for result in results)
    return [result.steps[0].cached_tokens for result in results]


def test_the_next_turn_may_drop_the_reasoning():
    history, opening = [*words(0, 97), TURN_END], words(1, 30)
    assert cached(make_engine(states=4), history + opening, history + words(2, 50)) == [0, 96]


def test_two_requests_share_only_their_system_prompt():
    system = [*words(0, 70), TURN_END]
    prompts = [[*system, *words(seed, 200), TURN_END, 1, 2] for seed in (1, 2)]
    assert cached(make_engine(states=4), *prompts) == [0, 64]


def test_prompts_that_part_within_a_message():
    prompts = [words(0, 700) + words(seed, 100) for seed in (1, 2, 3)]
    assert cached(make_engine(states=8), *prompts) == [0, 512, 688]


def test_snapshots_leave_a_large_step_whole():
    model, lengths = FakeModel(recurrent=True), []
    forward = model.forward
    model.forward = lambda chunks: (
        lengths.append(chunks[0].end - chunks[0].start) or forward(chunks)
    )
    states = StateSlots(BlockPool(4), model.copy_state, step_tokens=2048)
    scheduler = Scheduler(
        BlockPool(300), Budget(tokens=2048, sequences=1, logit_rows=1), states=states
    )
    prompts = [words(0, 4100) + words(seed, 100) for seed in (1, 2)]
    assert cached(Engine(model, scheduler, HostSampler()), *prompts) == [0, 4096]
    assert lengths[:2] == [2048, 2048]


def test_a_kept_reply_is_not_computed_again():
    engine, prompt = make_engine(states=4), words(0, 20)
    (first,) = generate(engine, [request(prompt, 200)])
    assert cached(engine, prompt + first.ids + words(1, 20)) == [192]


def test_a_long_prompts_snapshots_leave_the_others_alone():
    assert cached(make_engine(states=4), words(0, 44), words(1, 3000), words(0, 44)) == [0, 0, 32]


def test_choices_of_one_prompt_compute_it_once():
    results = generate(make_engine(states=8), [request(words(0, 90))] * 3)
    assert [result.steps[0].cached_tokens for result in results] == [0, 80, 80]


def test_a_sequence_holds_only_its_window():
    engine = make_engine(window_blocks=most_window_blocks(WINDOW, STEP))
    prompt = words(0, 900)
    assert cached(engine, prompt, prompt + words(1, 30), prompt[:500], max_tokens=1) == [0, 896, 0]
    assert not engine.scheduler.preemptions


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_gives_each_request_its_own_text(seed):
    rng = random.Random(seed)
    least = most_window_blocks(WINDOW, STEP)
    states, windows = rng.choice([(1, 0), (3, 0), (9, 0), (0, least), (0, 12), (0, 60), (4, 9)])
    engine = make_engine(rng.choice([18, 30, 200]), states, windows)
    stems = [[*words(n, 60), TURN_END, *words(n + 5, 90)] for n in range(2)]
    prompts = [
        rng.choice(stems)[: rng.randrange(150)] + words(rng.random(), rng.randint(1, 40))
        for _ in range(12)
    ]
    requests = [request(prompt, rng.randint(1, 90), logprobs=None) for prompt in prompts]
    for result in generate(engine, requests, stagger=rng.choice([0, 1, 7])):
        history = list(result.request.token_ids)
        assert len(result.ids) == result.request.max_tokens, result.failure
        for token_id in result.ids:
            assert token_id == follower(history)
            history.append(token_id)
    assert engine.scheduler.take_statistics().cache_usage == 0
