"""Every layout of weights, on every build of the C kernels and on torch."""

from dataclasses import replace
from functools import cache

import gguf
import pytest
import torch
from torch.nn import functional

from support.native import READERS, activations, framed, gguf_matrix
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.scaling import dequantize, in_rows
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.weights.quantized import (
    Levels,
    Quantized,
    QuantizedMatrix,
    quantize,
)
from tokenlane.engine.weights.rows import concatenate, kind_of

CPU = torch.device("cpu")
ROWS = [1, 2, 3, 4, 5, 6, 7, 9, 16, 17, 21, 25, 29, 160]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
ROUNDED = ["int4 16", "int4 128", "int8 32", "int8 1024", "fp8 128", "fp8 1024"]


def multiply(backend, x, weights, outputs):
    out, untouched = framed(len(x), outputs)
    backend.record(lambda ops: ops.linear(x, weights, out))(len(x))
    assert untouched()
    return out


def check_products(backend, weight, values, round_input):
    """Also that a row's result is the same to the bit, whatever it is batched with."""
    x, packed = activations(ROWS[-1], values.shape[1]), backend.pack(weight)
    whole, expected = (
        multiply(backend, x, packed, len(values)),
        round_input(x).double() @ values.double().T,
    )
    torch.testing.assert_close(whole.double(), expected, atol=2e-5 * expected.abs().max(), rtol=0)
    for rows in ROWS[:-1]:
        assert torch.equal(multiply(backend, x[-rows:], packed, len(values)), whole[-rows:]), rows


def to_int8(x, group):
    groups = functional.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    peaks = groups.abs().amax(-1, keepdim=True)
    return ((groups.double() * (127 / peaks)).round() * peaks / 127).flatten(1)[:, : x.shape[1]]


@cache
def sample(kind):
    """A ragged matrix that spans several stretches, and its values."""
    if kind in READERS:
        return gguf_matrix(
            kind, 83, 768 + gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
        )
    name, group = kind.split()
    weight = torch.randn(83, 1100, generator=torch.Generator().manual_seed(0))
    matrix = QuantizedMatrix((83, 1100), lambda rows: quantize(weight[rows], name, int(group)))
    return matrix, dequantize(*in_rows(matrix.read(slice(None)), CPU))


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_plain_weights(build, dtype, narrow):
    rounds = narrow and dtype == torch.bfloat16 and build.endswith("bf16")
    for inputs, outputs in [(1, 1), (7, 9), (33, 48), (769, 17), (1700, 211)]:
        weight = torch.randn(outputs, inputs).add(0.001).to(dtype)
        backend = NativeBackend(build, narrow=narrow)
        check_products(backend, weight, weight, lambda x: x.bfloat16() if rounds else x)
        ids = torch.randperm(outputs)
        assert torch.equal(backend.lookup(backend.pack(weight), ids), weight[ids].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bf16_values_take_12_bits_and_keep_their_outliers(build, dtype):
    backend, weight = NativeBackend(build), torch.randn(300, 4000).bfloat16().half().to(dtype)
    weight.view(-1)[::1001], weight.view(-1)[::703], weight[-1, :200] = -4096, 0, 2**-20
    packed = backend.pack(weight)
    assert packed.data.nbytes == 304 * 4000 * (1.5 if build.endswith("bf16") else 2)
    assert torch.equal(backend.lookup(packed, torch.arange(300)), weight.float())
    check_products(backend, weight, weight, lambda x: x.bfloat16() if build.endswith("bf16") else x)
    weight[:, ::2] = 0  # Pruned weights would be mostly exceptions.
    assert backend.pack(weight).data.nbytes == 304 * 4000 * 2


@pytest.mark.parametrize("kind", [*READERS, *ROUNDED])
def test_quantized_weights(build, kind):
    matrix, values = sample(kind)
    check_products(NativeBackend(build, narrow=False), matrix, values, lambda x: x)
    backend, group = NativeBackend(build), min(matrix.read(slice(0, 1)).group, 32)
    check_products(backend, matrix, values, lambda x: x if "fp8" in kind else to_int8(x, group))
    torch.testing.assert_close(
        backend.lookup(backend.pack(matrix), torch.arange(83)), values, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("kind", READERS)
def test_torch_holds_the_values_that_gguf_gives(kind):
    (matrix, values), backend = sample(kind), TorchBackend(CPU, torch.float32)
    packed, x = backend.pack(matrix), torch.randn(3, values.shape[1])
    assert torch.equal(backend.lookup(packed, torch.arange(83)), values)
    torch.testing.assert_close(multiply(backend, x, packed, 83), x @ values.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"]
)
def test_a_packed_type_takes_hardly_more_than_in_its_file(build, kind):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    packed = NativeBackend(build).pack(gguf_matrix(kind, 16, 512)[0])
    assert packed.data.nbytes <= 1.06 * 16 * 512 / weights * size


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (5, 32), (6, 16), (8, 32)])
def test_the_largest_codes_and_inputs_overflow_nothing(build, bits, group):
    half = 1 << bits - 1
    codes = torch.tensor([0, 2 * half - 1], dtype=torch.uint8)[:, None].repeat(1, 64)
    whole = Quantized(codes, bits, group, Levels(torch.ones(2, 64 // group)))
    backend, x = NativeBackend(build), torch.tensor([127.0, -127.0]).repeat(64, 4).T.contiguous()
    packed = backend.pack(QuantizedMatrix((2, 64), lambda _: whole))
    for rows in (2, 8):
        assert torch.equal(
            multiply(backend, x[:rows], packed, 2), x[:rows] @ (codes.float() - half).T
        )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_keeps_zeros_and_hides_no_fault(build, bad):
    backend, x = NativeBackend(build), torch.zeros(2, 800)
    x[1, 37] = bad
    out = multiply(backend, x, backend.pack(sample("Q8_0")[0]), 83)
    assert not out[0].any()
    assert not out[1].isfinite().any()


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_shuffled_columns_a_bias_and_a_residual(build, kernels):
    backend = (
        NativeBackend(build, narrow=False)
        if kernels == "native"
        else TorchBackend(CPU, torch.float32)
    )
    (matrix, values), order, bias = sample("int4 128"), torch.randperm(1100), torch.randn(83)
    x, (out, untouched) = torch.randn(9, 1100), framed(9, 83)
    expected, packed = (
        out + x[:, order] @ values.T + bias,
        backend.pack(replace(matrix, order=order), bias),
    )
    backend.record(lambda ops: ops.linear(x, packed, out, add=True))(9)
    torch.testing.assert_close(out, expected, atol=1e-3, rtol=0)
    assert untouched()


def test_matrices_of_one_kind_are_joined_piece_by_piece(build, monkeypatch):
    monkeypatch.setattr("tokenlane.engine.weights.pieces._PIECE_WEIGHTS", 1)
    matrices, values = zip(*(gguf_matrix("Q4_K", rows, 256) for rows in (37, 3, 24)), strict=True)
    assert len({kind_of(x) for x in (*matrices, sample("Q4_1")[0], sample("Q5_K")[0])}) == 3
    for backend in (NativeBackend(build), TorchBackend(CPU, torch.float32)):
        rows = backend.lookup(backend.pack(concatenate(matrices)), torch.arange(64))
        torch.testing.assert_close(rows, torch.cat(values), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("kind", "steps"), [("int8", 254), ("int4", 15)])
def test_rounding_at_load_is_within_half_a_step(build, kind, steps):
    backend, weight = NativeBackend(build, kind), torch.randn(17, 100)
    weight[0, :32] = 0
    rounded = backend.lookup(backend.pack(weight), torch.arange(17))
    assert not torch.equal(rounded, weight)
    for exact, kept in zip(weight.split(32, 1), rounded.split(32, 1), strict=True):
        assert ((exact - kept).abs().amax(1) <= exact.abs().amax(1) / steps * 1.01).all()
