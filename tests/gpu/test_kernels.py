"""The Triton kernels against torch in fp32."""

import random
from dataclasses import replace

import pytest
import torch

from tokenlane.engine.backends.cuda import fusion
from tokenlane.engine.backends.cuda.kernels import attention
from tokenlane.engine.backends.cuda.staging import Layout, Shape, Stager
from tokenlane.engine.backends.operands import SILU, AttentionSpec, LayerCache, Weights
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.scheduling.batch import Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, blocks_for
from tokenlane.engine.vision.worker.placed import EncodedImage, PlacedImage

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")
REFERENCE = TorchBackend(CPU, FP32)
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=["bf16", "fp16", "fp32"])


def stage(gpu, chunks, padded=0):
    stager, layout = Stager(gpu, len(chunks), 300, 16), Layout(chunks)
    shape = Shape(padded, padded, 1, 0) if padded else layout.shape
    stager.send(layout, shape)
    return stager.batch(chunks, shape)


def compare(gpu, dtype, describe, tensors, rows, chunks=None, padded=0):
    """Every tensor must end as under torch, so a stray write shows as well as a wrong one."""
    ours = [x.to(gpu.device, dtype, copy=True) for x in tensors]
    expected = [x.to(dtype).to(FP32, copy=True) for x in tensors]
    batch = chunks and stage(gpu, chunks, padded)
    launches = fusion.fuse(lambda ops: describe(ops, *ours))
    fusion.run(launches, max(rows, padded), batch)
    REFERENCE.record(lambda ops: describe(ops, *expected))(
        rows, chunks and PackedBatch.pack(chunks, CPU)
    )
    return launches, [x.cpu().float() for x in ours], expected


def assert_close(ours, expected, dtype):
    rounding = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(ours, expected, atol=3 * rounding, rtol=3 * rounding, equal_nan=True)


@each_dtype
@pytest.mark.parametrize(("size", "runs"), [(1, 1), (7, 3), (128, 9), (577, 1), (4096, 1)])
@pytest.mark.parametrize("residual", [False, True])
def test_rms_norm(gpu, dtype, size, runs, residual):
    width = size * runs

    def describe(ops, frame, weight, x, matrix, bias, out):
        inner = frame[:, 3 : 3 + width]
        if residual:
            ops.linear(x, Weights(matrix, bias), inner, add=True)
        ops.rms_norm(inner, weight, 1e-5, out if residual else inner)

    shapes = [(5, width + 7), (size,), (5, 8), (width, 8), (width,), (5, width)]
    tensors = [torch.randn(shape) / (1 if index == 0 else 3) for index, shape in enumerate(shapes)]
    launches, ours, expected = compare(gpu, dtype, describe, tensors, rows=3)
    assert len(launches) == 1
    assert_close(ours, expected, dtype)


@each_dtype
@pytest.mark.parametrize("width", [1, 999, 2500])
def test_gated_silu_over_the_whole_range(gpu, dtype, width):
    def describe(ops, frame):
        ops.activate(frame[:, :width], SILU, frame[:, width:], frame[:, :width])

    frame = torch.randn(3, 2 * width)
    frame[0, :width] = torch.linspace(-120, 120, width)
    assert_close(*compare(gpu, dtype, describe, [frame], rows=2)[1:], dtype)


def check_attention(gpu, dtype, spec, heads, spans, *, rotary=False, padded=0, images=()):
    """Over scattered blocks. Slots that no sequence has written hold NaN."""
    count = sum(blocks_for(end) for _, end in spans) + 2
    free = random.Random(0).sample(range(count), count)
    chunks = [
        Chunk(0, [0] * end, start, end, [free.pop() for _ in range(blocks_for(end))], 0, images, i)
        for i, (start, end) in enumerate(spans)
    ]
    sizes = (spec.key_size, spec.value_size)
    caches = [torch.full((count, BLOCK_TOKENS, spec.kv_heads, n), torch.nan) for n in sizes]
    earlier = PackedBatch.pack([replace(c, start=0, end=c.start) for c in chunks], CPU).whole.slots
    for stored in caches:
        stored.flatten(0, 1)[earlier] = torch.randn(len(earlier), *stored.shape[2:])
    rows = sum(end - start for start, end in spans)
    widths = (heads * spec.key_size, *(spec.kv_heads * size for size in sizes))

    def describe(ops, qkv, cos, sin, out, keys, values):
        sinks = None if spec.sinks is None else spec.sinks.to(qkv.device)
        if rotary:
            ops.rotate(qkv[:, : -widths[2]], 2 * cos.shape[1], cos, sin)
        cache = LayerCache(replace(spec, sinks=sinks), keys, values)
        ops.attend(*qkv.split(widths, dim=1), cache, out)

    held = max(rows, padded) + 1
    angles, out = torch.randn(held, spec.key_size // 2), torch.randn(held, heads * spec.value_size)
    tensors = [torch.randn(held, sum(widths)), angles.cos(), angles.sin(), out, *caches]
    tensors[0][rows:] = torch.nan
    launches, ours, expected = compare(gpu, dtype, describe, tensors, rows, chunks, padded)
    assert len(launches) == 1
    assert_close(ours[3:], expected[3:], dtype)


def spec_of(kv_heads, size, value_size=None, **extras):
    return AttentionSpec(
        kv_heads=kv_heads, key_size=size, value_size=value_size or size, scale=size**-0.5, **extras
    )


RAGGED = [(301, 302), (0, 1), (15, 17), (45, 176), (0, 17), (63, 64)]


@pytest.mark.parametrize(
    ("dtype", "heads", "spec", "rotary"),
    [
        (BF16, 4, spec_of(2, 64), True),
        (FP16, 1, spec_of(1, 64, window=1), False),
        (BF16, 3, spec_of(1, 128, window=100, soft_cap=2.0), True),
        (FP16, 2, spec_of(1, 128, sinks=torch.tensor([-3.0, 6])), True),
        (BF16, 2, spec_of(1, 256, window=37, sinks=torch.tensor([1.0, 200])), False),
        (FP16, 1, spec_of(1, 256, soft_cap=50.0), True),
        (FP32, 2, spec_of(1, 20, window=64), True),
        (BF16, 2, spec_of(1, 512), True),
        (FP16, 18, spec_of(1, 24, 10), False),
    ],
)
def test_ragged_attention(gpu, monkeypatch, dtype, heads, spec, rotary):
    monkeypatch.setattr(attention, "_PROGRAMS", 25)  # Five splits: uneven, and quick to interpret.
    spans = RAGGED if heads < 10 else [(0, 17), (70, 71)]
    check_attention(gpu, dtype, spec, heads, spans, rotary=rotary)


@pytest.mark.parametrize("window", [None, 2500])
def test_a_long_context_is_split_and_joined(gpu, window):
    spec = spec_of(1, 64, window=window, sinks=torch.tensor([7.0, 9.0]))
    check_attention(gpu, FP32, spec, 2, [(4200, 4201)])


def test_padding_writes_to_no_block(gpu):
    check_attention(gpu, FP16, spec_of(1, 64), 2, [(20, 21), (3, 5)], rotary=True, padded=8)


@pytest.mark.parametrize(("end", "image"), [(12, range(3, 9)), (150, range(100, 140))])
def test_an_images_tokens_see_each_other(gpu, end, image):
    placed = PlacedImage(EncodedImage(b"", [], None, bidirectional=True), list(image))
    check_attention(gpu, FP16, spec_of(1, 64, window=30), 1, [(2, end)], images=[placed])


def test_blocks_beyond_two_to_the_31_elements(gpu):
    spec, far = spec_of(1, 64), (1 << 31) // (BLOCK_TOKENS * 64)
    # Keys and values share it, two blocks apart. On the CPU, only pages that are written exist.
    whole = torch.empty(far + 4, BLOCK_TOKENS, 1, 64, dtype=FP16, device=gpu.device)
    q, k, v = torch.randn(3, 21, 64, dtype=FP16, device=gpu.device)

    def attend(blocks):
        out, cache = torch.zeros_like(q), LayerCache(spec, whole, whole[2:])
        for start, end in ((0, 20), (20, 21)):
            chunks = [Chunk(0, [0] * end, start, end, blocks, 0)]
            batch = stage(gpu, chunks)
            fusion.Attention(q[start:], k[start:], v[start:], cache, out[start:])(0, batch)
        return out

    assert torch.equal(attend([far + 1, far]), attend([0, 1]))
    assert torch.equal(whole[far + 1, :, 0], k[:BLOCK_TOKENS])
