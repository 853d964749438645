"""A draft's rows are sampled all at once, each as if the guesses before it had been taken."""

import pytest
import torch

from support.engines import request
from tokenlane.engine.backends.cuda.sampler import DeviceSampler
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import Turn


def draw(gpu, draft, **settings):
    """From logits that favour token 0, then 1, in rows that follow another sequence's."""
    logits = torch.tensor([[0.0, 0, 9]] + [[3, 2.5, 0]] * (1 + len(draft)), device=gpu.device)
    turn = Turn(Sequence(0, request([2], 100, **settings)), 1, draft)
    (tokens,) = DeviceSampler(gpu).begin(logits, [turn]).tokens()
    return [token.id for token in tokens]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"frequency_penalty": 0.3}, [0, 0, 1, 0]),
        ({"presence_penalty": 1}, [0, 1, 0, 0]),
        ({"repetition_penalty": 2}, [0, 1, 0, 0]),
        ({"min_tokens": 2, "stop_token_ids": frozenset({0})}, [1, 1, 0]),
        ({"temperature": 1, "top_p": 0}, [0, 0]),
        ({"temperature": 1, "min_p": 1}, [0, 0]),
        ({"temperature": 2e-5}, [0, 0]),
        ({"temperature": 1, "repetition_penalty": 1e300, "top_p": 0.1}, [0, 1]),
    ],
)
def test_each_row_counts_the_guesses_before_it(gpu, settings, expected):
    assert draw(gpu, expected[:-1], **settings) == expected


def test_an_id_outside_the_vocabulary_never_reaches_the_device(gpu):
    with pytest.raises(IndexError, match="outside the model's vocabulary"):
        draw(gpu, [], min_tokens=1, stop_token_ids=frozenset({3}))
