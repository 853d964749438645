"""Experts, recurrent state and adapters on every build, against torch."""

import pytest
import torch

from support.mixers import CASES, CHUNKS, ROWS, prepare
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.operands import SILU, ExpertWeights, Routing
from tokenlane.engine.backends.torch_backend import TorchBackend


def results(name, backend):
    describe, outputs = prepare(name, backend)
    backend.record(describe)(ROWS, backend.stage(CHUNKS))
    return torch.cat([x.flatten() for x in outputs])


@pytest.mark.parametrize("name", CASES)
def test_against_torch(name, build):
    expected = results(name, TorchBackend(torch.device("cpu"), torch.float32))
    exact, narrow = (results(name, NativeBackend(build, narrow=x)) for x in (False, True))
    torch.testing.assert_close(exact, expected, atol=1e-5 * expected.abs().max(), rtol=0)
    assert (narrow - expected).norm() < 0.03 * expected.norm()


def test_a_token_whose_logits_are_no_numbers_spoils_only_itself():
    backend = NativeBackend()
    up, down = (backend.pack_experts(torch.randn(64, 16), None, 4) for _ in range(2))
    routing = Routing(chosen=4, sigmoid=False, normalize=True, scales=torch.ones(4))
    experts = ExpertWeights(inputs=[up], output=down, width=16, activation=SILU, routing=routing)
    x, logits, out = torch.randn(3, 16), torch.randn(3, 4), torch.zeros(3, 16)
    logits[1] = torch.nan
    backend.record(lambda ops: ops.mix_experts(x, logits, experts, out, add=False))(3)
    assert out.isfinite().all(1).tolist() == [True, False, True]
