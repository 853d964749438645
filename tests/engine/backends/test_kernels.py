"""The C kernels against torch."""

import random

import pytest
import torch
from torch.nn import functional

from support.native import BUILDS, framed
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.operands import SILU, AttentionSpec
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.scheduling.batch import Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import blocks_for

CPU = torch.device("cpu")


@pytest.fixture
def native(build):
    return NativeBackend(build)


def test_the_cache_rounds_as_torch_does(native):
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    values = torch.cat((halves, ties, -ties, ties * 1.00001, torch.tensor([65519, 65520, 1e30])))
    values = values.view(-1, 4)
    spec = AttentionSpec(kv_heads=1, key_size=4, value_size=4, scale=1)
    cache, zeros, out = native.allocate_cache(spec, 1), torch.zeros(1, 4), torch.empty(1, 4)
    row, batch = zeros.clone(), PackedBatch.pack([Chunk(0, [0], 0, 1, [0], 0)], CPU)
    run = native.record(lambda ops: ops.attend(zeros, zeros, row, cache, out))
    for sample in (*values[::13], values[-1]):
        row[0] = sample
        run(1, batch)
        assert torch.equal(out[0], sample.half().float())


@pytest.mark.parametrize(("size", "runs"), [(1, 1), (7, 3), (64, 9), (577, 1)])
def test_rms_norm(native, size, runs):
    (x, untouched), weight = framed(5, size * runs), torch.randn(size)
    expected = functional.rms_norm(x.reshape(5, runs, size), (size,), weight, 1e-5).flatten(1)
    native.record(lambda ops: ops.rms_norm(x, weight, 1e-5, x))(5)
    torch.testing.assert_close(x, expected)
    assert untouched()


@pytest.mark.parametrize("half", [1, 5, 32, 50])
def test_rotate(native, half):
    (x, untouched), angles = framed(4, 6 * half), torch.randn(4, half)
    pairs = torch.complex(*x.reshape(4, 3, 2, half).unbind(2)) * torch.exp(1j * angles[:, None])
    native.record(lambda ops: ops.rotate(x, 2 * angles.shape[1], angles.cos(), angles.sin()))(4)
    torch.testing.assert_close(x, torch.stack((pairs.real, pairs.imag), 2).flatten(1))
    assert untouched()


def test_gated_silu_over_the_whole_range(native):
    gate = torch.cat((torch.linspace(-120, 120, 997), torch.tensor([-1e30, 1e30])))[None]
    up, (out, untouched) = torch.randn_like(gate), framed(1, 999)
    native.record(lambda ops: ops.activate(gate, SILU, up, out))(1)
    torch.testing.assert_close(out, functional.silu(gate) * up, atol=1e-4, rtol=1e-5)
    assert untouched()


def test_more_rows_than_the_buffers_hold_are_refused(native):
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match="3 rows"):
        native.record(lambda ops: ops.activate(x, SILU, x, x))(3)


def plain_attention(q, k, v, spec):
    """The last len(q) positions of one sequence, in fp64."""
    group = q.shape[1] // spec.kv_heads
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    visible = torch.ones(len(q), len(k)).tril(len(k) - len(q))
    if spec.window:
        visible = visible.triu(len(k) - len(q) - spec.window + 1)
    weights = scores.exp() * visible
    sinks = 0 if spec.sinks is None else spec.sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), v)


@pytest.mark.parametrize("kernels", [*BUILDS, "torch"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size", "extras", "longest"),
    [
        (9, 3, 64, 64, {}, 700),
        (2, 1, 64, 64, {}, 9000),
        (1, 1, 2, 2, {}, 300),
        (7, 1, 20, 20, {"window": 1}, 300),
        (4, 4, 24, 10, {"window": 37}, 600),
        (4, 2, 128, 128, {"window": 300, "soft_cap": 2.0}, 1100),
        (50, 1, 8, 8, {"sinks": torch.linspace(-3, 9, 50)}, 100),
        (2, 1, 512, 512, {}, 70),
    ],
)
def test_attention(kernels, heads, kv_heads, key_size, value_size, extras, longest):
    torch.manual_seed(0)
    backend = TorchBackend(CPU, torch.float32) if kernels == "torch" else NativeBackend(kernels)
    spec = AttentionSpec(
        kv_heads=kv_heads, key_size=key_size, value_size=value_size, scale=key_size**-0.5, **extras
    )
    lengths, last_steps = [longest, 17, 33, 64], [61, 1, 32, 2]
    scattered = random.Random(0).sample(range(700), 700)
    cache = backend.allocate_cache(spec, 700)
    cache.keys.fill_(torch.nan)  # what a failed sequence may leave behind
    cache.values.fill_(torch.nan)
    tables = [[scattered.pop() for _ in range(blocks_for(length))] for length in lengths]
    shapes = ((heads, key_size), (kv_heads, key_size), (kv_heads, value_size))
    data = [[torch.randn(length, *shape).half().float() for shape in shapes] for length in lengths]

    def run(spans):
        chunks = [Chunk(0, [0] * b, a, b, t, 0) for (a, b), t in zip(spans, tables, strict=True)]
        q, k, v = (
            torch.cat([d[i][c.start : c.end] for d, c in zip(data, chunks, strict=True)]).flatten(1)
            for i in range(3)
        )
        out = torch.empty(len(q), heads * value_size)
        backend.record(lambda ops: ops.attend(q, k, v, cache, out))(
            len(q), PackedBatch.pack(chunks, CPU)
        )
        return out

    splits = [length - step for length, step in zip(lengths, last_steps, strict=True)]
    run([(0, split) for split in splits])
    out = run(list(zip(splits, lengths, strict=True)))
    expected = [
        plain_attention(q[s:], k, v, spec) for (q, k, v), s in zip(data, splits, strict=True)
    ]
    torch.testing.assert_close(out.double(), torch.cat(expected).flatten(1), atol=2e-5, rtol=0)
