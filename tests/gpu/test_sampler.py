"""The sampling kernels against the host's sampler."""

import pytest
import torch

from support.engines import request
from support.gpus import SimulatedGpu, without_waiting
from tokenlane.engine.backends.cuda.kernels import sampling
from tokenlane.engine.backends.cuda.sampler import DeviceSampler
from tokenlane.engine.sampling.sampler import HostSampler
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import DraftVerifier


def device_sampler(gpu, logits):
    results = torch.zeros(len(logits), 2, dtype=torch.int32, device=gpu.device)
    return DeviceSampler(gpu, results, *logits.shape)


def draw(gpu, draft, **settings):
    """From logits that favour token 0, then 1, in rows that follow another sequence's."""
    logits = torch.tensor([[0.0, 0, 9]] + [[3, 2.5, 0]] * (1 + len(draft)), device=gpu.device)
    verifier = DraftVerifier(Sequence(0, request([2], 100, **settings)), 1, draft)
    sampler = device_sampler(gpu, logits)
    with without_waiting(gpu):
        finish = sampler.launch(logits, [verifier])
    finish()
    return [token.id for token in verifier.tokens]


def draw_rows(sampler, logits, settings):
    verifiers = []
    for row in range(len(logits)):
        sequence = Sequence(row, request([2], seed=row, logprobs=None, **settings))
        sequence.index = row
        verifiers.append(DraftVerifier(sequence, row, ()))
    sampler.launch(logits, verifiers)()
    return [verifier.tokens[0].id if verifier.tokens else None for verifier in verifiers]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "with ties"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 3, "top_k": 50},
        {"temperature": 2, "top_k": 10**6, "top_p": 0.3},
        {"temperature": 2, "top_k": 300, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_a_large_vocabulary_gives_the_tokens_of_the_host(gpu, monkeypatch, dtype, settings):
    rows, vocabulary = 64, 128_256
    if isinstance(gpu, SimulatedGpu):
        rows, vocabulary = 4, 1100
        monkeypatch.setattr(sampling, "_SPAN", 128)
    logits = (5 * torch.randn(rows, vocabulary)).to(dtype)
    logits[1, 7:] = -torch.inf
    ours = draw_rows(device_sampler(gpu, logits), logits.to(gpu.device), settings)
    expected = draw_rows(HostSampler(), logits.clone(), settings)
    # Among so many tokens, rounding may move a share over to the neighbour.
    assert sum(a != b for a, b in zip(ours, expected, strict=True)) <= rows // 32


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_without_a_possible_token_say_so(gpu, temperature):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[0, nan, 1], [-inf, -inf, -inf], [0, inf, 0], [-inf, 5, -inf]])
    settings = {"temperature": temperature, "top_p": 0.9}
    drawn = draw_rows(device_sampler(gpu, logits), logits.to(gpu.device), settings)
    assert drawn == [None, None, None, 1]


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
def test_each_row_counts_the_drafts_before_it(gpu, settings, expected):
    assert draw(gpu, expected[:-1], **settings) == expected


def test_an_id_outside_the_vocabulary_never_reaches_the_device(gpu):
    with pytest.raises(IndexError, match="outside the model's vocabulary"):
        draw(gpu, [], min_tokens=1, stop_token_ids=frozenset({3}))
