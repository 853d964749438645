from functools import partial

import pytest
import torch
from transformers import generation

from support.engines import request
from support.native import BUILDS
from tokenlane.engine.backends.cpu.kernels.binding import load_library
from tokenlane.engine.backends.cpu.sampler import NativeChooser
from tokenlane.engine.sampling import sampler
from tokenlane.engine.scheduling.sequence import Sequence


def sequence(prompt=(0,), output=(), **settings):
    made = Sequence(0, request(prompt, 100, **settings))
    for token_id in output:
        made.append(token_id)
    return made


@pytest.fixture(params=["torch", *BUILDS])
def sample(request):
    if request.param == "torch":
        return sampler.sample
    return partial(sampler.sample, choose=NativeChooser(load_library(request.param)))


@pytest.fixture
def pick(sample):
    return lambda logits, **settings: sample(
        torch.tensor([logits]).float(), [sequence(**settings)]
    )[0]


class Evenly:
    """Stands in for the generator, to read off the distribution without sampling noise."""

    def __init__(self, value):
        self.random = lambda: value


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 7},
        {"temperature": 0.7, "top_p": 0.6},
        {"temperature": 2.0, "top_p": 0.9},  # keeps more than the first candidates
        {"temperature": 1.5, "min_p": 0.1},
        {"temperature": 2.0, "top_k": 300, "top_p": 0.8, "min_p": 0.01},
    ],
)
def test_the_distribution_is_that_of_transformers(sample, settings):
    logits = torch.randn(1, 603, generator=torch.Generator().manual_seed(0)) * 2
    warpers = {
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    warped = logits
    for name, value in settings.items():
        warped = warpers[name](value)(None, warped)
    expected, draws = warped.softmax(-1)[0], 4000
    sequences = [sequence(logprobs=None, **settings) for _ in range(draws)]
    for index, each in enumerate(sequences):
        each.random = Evenly(index / draws)
    ids = torch.tensor([token.id for token in sample(logits.repeat(draws, 1), sequences)])
    assert (expected[ids] > 0).all()
    assert (ids.bincount(minlength=603) / draws - expected).abs().max() < 1.5 / draws


def test_a_seed_gives_the_same_tokens_in_any_batch(sample):
    logits = torch.randn(20, 3, 500, generator=torch.Generator().manual_seed(0))

    def run(seed, *others):
        batch = [sequence(temperature=1, top_p=0.9, seed=seed), *others]
        return [sample(step[: len(batch)].clone(), batch)[0].id for step in logits]

    assert run(7) == run(7, sequence(), sequence(temperature=2, top_k=400)) != run(8)


def test_repetition_penalty_covers_the_prompt_and_both_signs(pick):
    assert pick([3, 2], repetition_penalty=2).id == 1
    assert pick([-1, -1.5], repetition_penalty=2).id == 1
    assert pick([3, 2], repetition_penalty=1.4).id == 0


def test_presence_and_frequency_penalties_cover_only_the_output(pick):
    assert pick([3, 2], presence_penalty=2, frequency_penalty=2).id == 0
    assert pick([3, 2], output=[0, 0], presence_penalty=0.6).id == 0
    assert pick([3, 2], output=[0, 0], presence_penalty=1.1).id == 1
    assert pick([3, 2], output=[0, 0], frequency_penalty=0.6).id == 1


def test_min_tokens_bars_the_stop_tokens_until_it_is_reached(pick):
    settings = {"min_tokens": 2, "stop_token_ids": frozenset({0})}
    assert pick([3, 2], output=[1], **settings).id == 1
    assert pick([3, 2], output=[1, 1], **settings).id == 0


def test_logprobs_are_the_models_own(pick):
    token = pick([3, 2, 1], logit_bias=((2, 50.0),), temperature=0.5, logprobs=2)
    expected = torch.tensor([3.0, 2, 1]).log_softmax(0).tolist()
    assert (token.id, token.logprobs.rank) == (2, 3)
    assert token.logprobs.logprob == pytest.approx(expected[2])
    assert dict(token.logprobs.top) == pytest.approx({0: expected[0], 1: expected[1]})


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-300},
        {"temperature": 2e-5},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1, "repetition_penalty": 1e300},
        {"temperature": 1, "repetition_penalty": 1e-300, "prompt": [1]},
    ],
)
def test_extreme_settings_give_the_best_token(pick, settings):
    assert pick([1, 30, 2], **settings).id == 1


@pytest.mark.parametrize("place", [0, 20, 66])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_sound_best_token_gives_none(pick, place, temperature):
    logits = [-torch.inf] * 67
    assert pick(logits, temperature=temperature) is None
    for value, expected in ((-5, place), (torch.inf, None), (torch.nan, None)):
        logits[place] = value
        token = pick(logits, temperature=temperature, top_k=3, top_p=0.5)
        assert (token and token.id) == expected
