import pytest
import torch

from tokenlane.engine.backends.scaling import dequantize, quantize_in_rows


@pytest.mark.parametrize(
    ("kind", "bytes_per_weight", "error"),
    [("int4", 0.5, 0.12), ("int8", 1, 0.01), ("fp8", 1, 0.04)],
)
@pytest.mark.parametrize("inputs", [256, 333])
def test_rounding_costs_what_the_bits_allow(kind, bytes_per_weight, error, inputs):
    weight = torch.randn(2, 9, inputs, generator=torch.Generator().manual_seed(0))
    weight *= torch.logspace(-3, 2, 9)[:, None]
    weight[0, 0] = 0
    codes, scaling = quantize_in_rows(weight, kind)
    assert codes.nbytes == pytest.approx(weight.numel() * bytes_per_weight, rel=0.01)
    assert ((dequantize(codes, scaling) - weight).norm(dim=-1) <= error * weight.norm(dim=-1)).all()
