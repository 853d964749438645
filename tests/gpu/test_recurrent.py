"""Recurrent layers, fed in ragged chunks, against torch and transformers on whole sequences."""

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_next import modeling_qwen3_next

from support.gpus import relative_error
from tokenlane.engine.backends.cuda.kernels import recurrent

LENGTH = 23
STEPS = [[(0, 0, 1), (1, 0, 19)], [(1, 19, 20), (0, 1, 3)], [(0, 3, 23), (1, 20, 23)]]
each_dtype = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.01), (torch.float32, 1e-4)]
)


def in_steps(gpu, layer, inputs, width):
    """`inputs` are [2 sequences, LENGTH, ...]. Their states are the third and the first."""
    whole = torch.zeros(2, LENGTH, width)
    for step in STEPS:
        spans, row = [(0, 0, 1, 0)], 0  # padding
        for sequence, start, end in step:
            spans.append((row, row := row + end - start, 2 - 2 * sequence, start > 0))
        ragged = [torch.cat([x[s, a:b].flatten(1) for s, a, b in step]) for x in inputs]
        out = torch.full((row, width), torch.nan, dtype=inputs[0].dtype, device=gpu.device)
        layer(*(x.to(gpu.device) for x in (*ragged, torch.tensor(spans, dtype=torch.int32))), out)
        for (sequence, start, end), (first, last, *_) in zip(step, spans[1:], strict=True):
            whole[sequence, start:end] = out[first:last]
    return whole


@each_dtype
@pytest.mark.parametrize(("width", "silu"), [(4, True), (3, False)])
def test_short_convolution(gpu, dtype, tolerance, width, silu):
    x, weight, bias = (torch.randn(s).to(dtype) for s in ((2, LENGTH, 150), (150, width), (150,)))
    states = torch.full((3, width - 1, 150), torch.nan, dtype=dtype, device=gpu.device)
    parameters = (weight.to(gpu.device), bias.to(gpu.device) if silu else None)

    def layer(rows, spans, out):
        recurrent.convolve(rows, *parameters, states, spans, out, silu=silu)

    padded = functional.pad(x.float().mT, (width - 1, 0))
    expected = functional.conv1d(padded, weight.float()[:, None], groups=150).mT
    expected = functional.silu(expected + bias) if silu else expected
    assert relative_error(in_steps(gpu, layer, [x], 150), expected) < tolerance
    assert states[1].isnan().all()


def delta_net(q, k, v, log_decays, rates):
    return modeling_qwen3_next.torch_recurrent_gated_delta_rule(
        q, k, v, log_decays, rates, None, False, use_qk_l2norm_in_kernel=True
    )[0]


def mamba(q, k, v, log_decays, rates):
    """In its dual form, as attention with no softmax, so that it shares nothing with the kernel."""
    decayed = log_decays.cumsum(1).mT
    weights = (decayed[..., None] - decayed[..., None, :]).exp().tril()
    return torch.einsum("bthk,bshk,bhts,bsh,bshv->bthv", q, k, weights, rates, v)


@each_dtype
@pytest.mark.parametrize("reference", [delta_net, mamba])
def test_linear_recurrences(gpu, dtype, tolerance, reference):
    q, k = torch.randn(2, 2, LENGTH, 2, 24).to(dtype)
    v = torch.randn(2, LENGTH, 4, 10).to(dtype)
    log_decays, rates = -torch.rand(2, LENGTH, 4) / 3, torch.rand(2, LENGTH, 4)
    states = torch.full((3, 4, 10, 24), torch.nan, device=gpu.device)

    def layer(*tensors):
        recurrent.recur(*tensors[:5], states, *tensors[5:], delta_rule=reference is delta_net)

    shared = (x.float().repeat_interleave(2, dim=2) for x in (q, k))
    expected = reference(*shared, v.float(), log_decays, rates).flatten(2)
    ours = in_steps(gpu, layer, [q, k, v, log_decays, rates], 40)
    assert relative_error(ours, expected) < tolerance
    assert states[1].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("reference", [delta_net, mamba])
def test_the_librarys_kernels_go_on_from_our_state(gpu, chunkwise, reference):
    q, k = torch.randn(2, 1, 150, 2, 32).bfloat16()
    v = torch.randn(1, 150, 4, 16).bfloat16()
    log_decays, rates = -torch.rand(1, 150, 4) / 20, torch.rand(1, 150, 4)
    inputs = [x[0].flatten(1).to(gpu.device) for x in (q, k, v, log_decays, rates)]
    states, out = torch.zeros(1, 4, 16, 32, device=gpu.device), torch.zeros_like(inputs[2])

    def scan(*span):
        spans = torch.tensor([span], dtype=torch.int32, device=gpu.device)
        recurrent.recur(*inputs, states, spans, out, delta_rule=reference is delta_net, longest=5)

    scan(0, 5, 0, 0)
    scan(5, 145, 0, 1)  # too long for it
    middle = [x[5:145] for x in inputs]
    chunkwise.recur(*middle, states[0], out[5:145], delta_rule=reference is delta_net)
    scan(145, 150, 0, 1)
    shared = (x.float().repeat_interleave(2, dim=2) for x in (q, k))
    expected = reference(*shared, v.float(), log_decays, rates).flatten(2)[0]
    assert relative_error(out.cpu(), expected) < 0.02
