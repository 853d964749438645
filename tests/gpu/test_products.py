"""Quantized linears, experts and adapters against torch in fp32."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from support.gpus import SimulatedGpu, packed_weights, relative_error, without_waiting
from tokenlane.engine.backends.cuda.kernels import grouped, linear, weights
from tokenlane.engine.backends.cuda.launches import Linear
from tokenlane.engine.backends.cuda.selfcheck import Mismatch, SelfCheck
from tokenlane.engine.backends.operands import Weights
from tokenlane.engine.backends.scaling import Scaling, dequantize, quantize_in_rows

KINDS = ["int4", "int8", "fp8", "fp8 groups", "table"]
TOLERANCES = {torch.bfloat16: 0.01, torch.float16: 0.002, torch.float32: 1e-5}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "rows", "outputs", "inputs"),
    [
        (torch.bfloat16, 1, 64, 512),
        (torch.float16, 19, 70, 333),
        (torch.float32, 3, 33, 72),
        (torch.bfloat16, 130, 48, 272),
    ],
)
def test_quantized_linears(gpu, kind, dtype, rows, outputs, inputs):
    packed, matrix, bias = packed_weights(
        kind, outputs, inputs, dtype=dtype, device=gpu.device, bias=rows > 1
    )
    x = torch.randn(rows, inputs + 16).to(gpu.device, dtype)[:, :inputs]
    out = torch.full((rows + 1, outputs), torch.nan, dtype=dtype, device=gpu.device)
    linear.linear(x, packed, out[:rows])
    # FP8's own tensor cores round the activations too.
    rounded = kind == "fp8" and dtype == torch.bfloat16 and not isinstance(gpu, SimulatedGpu)
    error = relative_error(out[:rows], functional.linear(x.float(), matrix, bias))
    assert error < (0.05 if rounded else TOLERANCES[dtype])
    assert out[rows].isnan().all()


def test_every_fp8_code_is_read_exactly(gpu):
    codes = torch.arange(256, dtype=torch.uint8, device=gpu.device).view(torch.float8_e4m3fn)[None]
    scaling = Scaling(256, 256, torch.ones(1, 1, device=gpu.device))
    packed = replace(packed_weights("plain", 1, 1)[0], data=codes, scaling=scaling)
    numbers = ~codes.float().isnan()
    assert torch.equal(weights.unpack(packed, torch.float32)[numbers], codes.float()[numbers])


def gated(both):
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate) * up


@pytest.mark.parametrize(
    ("kind", "dtype", "rows", "experts"),
    [
        ("plain", torch.bfloat16, 1, 7),
        ("plain", torch.bfloat16, 90, 3),
        ("plain", torch.float32, 21, 5),
        ("int4", torch.float16, 40, 3),
        ("table", torch.bfloat16, 5, 12),
        ("fp8 groups", torch.float16, 5, 4),
    ],
)
def test_experts_need_no_waiting(gpu, kind, dtype, rows, experts):
    options = {"dtype": dtype, "device": gpu.device, "bias": kind == "table"}
    up, up_matrix, up_bias = packed_weights(kind, experts, 2 * 40, 136, **options)
    down, down_matrix, down_bias = packed_weights(kind, experts, 136, 40, **options)
    x = torch.randn(rows, 136).to(gpu.device, dtype)
    shares, choices = torch.randn(rows, experts).to(gpu.device).softmax(-1).topk(2)
    with without_waiting(gpu):
        ours = grouped.mix_experts(x, choices, shares, [up], gated, down)
    widened = torch.einsum("ri,rkoi->rko", x.float(), up_matrix[choices]) + up_bias[choices]
    results = torch.einsum("rki,rkoi->rko", gated(widened), down_matrix[choices])
    expected = ((results + down_bias[choices]) * shares[..., None]).sum(1)
    assert relative_error(ours, expected) < 2 * TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("architecture", "dtype", "inputs", "suits"),
    [
        (90, torch.bfloat16, 16, True),
        (80, torch.bfloat16, 16, False),
        (120, torch.bfloat16, 16, False),
        (90, torch.float16, 16, False),
        (90, torch.bfloat16, 12, False),
    ],
)
def test_torch_groups_experts_only_where_it_needs_no_waiting(
    monkeypatch, architecture, dtype, inputs, suits
):
    monkeypatch.setattr(grouped, "architecture", lambda: architecture)
    assert grouped.suits_torch(packed_weights("plain", 3, 16, inputs, dtype=dtype)[0]) == suits


def test_torchs_grouped_product_takes_an_expert_with_no_rows(gpu):
    square, matrix, _ = packed_weights("plain", 3, 16, 16, dtype=torch.bfloat16, device=gpu.device)
    x = torch.randn(51, 16).to(gpu.device, torch.bfloat16)
    choices = torch.arange(51, device=gpu.device)[:, None] % 2 * 2
    ours = grouped.mix_experts(
        x, choices, torch.ones_like(choices), [square], torch.neg, square, by_torch=True
    )
    expected = -(matrix @ matrix)[choices[:, 0]] @ x.float()[..., None]
    assert relative_error(ours, expected[..., 0]) < 0.02


def test_the_self_check_allows_for_activations_in_fp8(gpu, monkeypatch):
    """Like trained weights, these make most of their output from a few directions."""
    matrix = torch.randn(256, 2) @ torch.randn(2, 256) + torch.randn(256, 256) / 2
    codes, scaling = quantize_in_rows(matrix.to(gpu.device, torch.bfloat16), "fp8")
    if isinstance(gpu, SimulatedGpu):

        def on_fp8_cores(x, weights, out):
            rounded = dequantize(*quantize_in_rows(x, "fp8"))
            return out.copy_(rounded.float() @ dequantize(codes, scaling).float().T)

        monkeypatch.setattr(linear, "architecture", lambda: 90)
        monkeypatch.setattr(linear, "_fp8_linear", on_fp8_cores)
    x = torch.zeros(1, 256, dtype=torch.bfloat16)
    launch = Linear(x, Weights(codes, None, scaling=scaling), x, add=False)
    SelfCheck(gpu, torch.bfloat16).require(launch)
    monkeypatch.setattr(linear, "linear", lambda x, weights, out: out.zero_())
    with pytest.raises(Mismatch):
        SelfCheck(gpu, torch.bfloat16).require(launch)


@pytest.mark.parametrize(("dtype", "rank"), [(torch.bfloat16, 16), (torch.float32, 4)])
def test_adapters_share_a_batch_with_rows_that_have_none(gpu, dtype, rank):
    shrink, a, _ = packed_weights("plain", 4, rank, 200, dtype=dtype, device=gpu.device)
    expand, b, _ = packed_weights("plain", 4, 70, rank, dtype=dtype, device=gpu.device)
    choices = torch.tensor([3, -1, 0, *[1] * 20, -1, 3], device=gpu.device)
    x, base = (torch.randn(len(choices), width).to(gpu.device, dtype) for width in (200, 70))
    out = base.clone()
    with without_waiting(gpu):
        grouped.add_adapters(x, grouped.Groups.sort(choices, 4), shrink, expand, out)
    change = (b[choices] @ a[choices] @ x.float()[..., None])[..., 0] * (choices >= 0)[:, None]
    assert relative_error(out, base + change) < TOLERANCES[dtype]
    assert torch.equal(out[choices < 0], base[choices < 0])
