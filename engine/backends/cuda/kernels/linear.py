"""Linear layers. Torch's products serve wherever they can read the weights as they are held."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlane.engine.backends.cuda.kernels import weights as packed
from tokenlane.engine.backends.cuda.kernels.launching import (
    architecture,
    early_launch,
    wait_for_inputs,
)
from tokenlane.engine.backends.cuda.kernels.weights import multiply
from tokenlane.engine.backends.operands import Weights

MOST_PACKED_ROWS = 128  # With more, unpacking the weights once costs less than for each tile.
_PROGRAMS = 528  # The inputs are split until there are about this many, to fill a large device.
_SUMMED_COLUMNS = 512
_FP8_HIGHEST = tl.constexpr(448.0)


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 3


def tiling_for(rows: int, element_size: int) -> Tiling:
    """Each stays in the 99 KiB of shared memory that all cards have."""
    if element_size > 2:
        return Tiling(16, 32, 64)
    return Tiling(16, 64, 128) if rows <= 16 else Tiling(64, 64, 64 if rows > 64 else 128)


def linear(x: Tensor, weights: Weights, out: Tensor | None = None) -> Tensor:
    matrix, bias = weights.data, weights.bias
    out = x.new_empty(len(x), len(matrix)) if out is None else out
    if weights.order is not None:
        x = x[:, weights.order]
    if weights.scaling:
        if suits_fp8_cores(x, weights) and out.is_contiguous():
            return _fp8_linear(x, weights, out)
        if len(x) <= MOST_PACKED_ROWS:
            return packed_linear(x, weights, out, tiling_for(len(x), x.element_size()))
        matrix = packed.unpack(weights, x.dtype)
    if bias is None:
        return torch.mm(x, matrix.T, out=out)
    return torch.addmm(bias, x, matrix.T, out=out)


def packed_linear(x: Tensor, weights: Weights, out: Tensor, tiling: Tiling) -> Tensor:
    (rows, inputs), outputs = x.shape, out.shape[1]
    grid = triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs)
    steps = triton.cdiv(inputs, tiling.inputs)
    share = triton.cdiv(steps, max(_PROGRAMS // (grid[0] * grid[1]), 1))
    splits = triton.cdiv(steps, share)
    parts = x.new_empty((splits, rows, outputs), dtype=torch.float32)
    _packed_linear[(*grid, splits)](
        x, x.stride(0), parts, rows, share, *packed.describe(weights), outputs, *tiling[:3],
        num_warps=tiling.warps, num_stages=tiling.stages, **early_launch(),
    )  # fmt: skip
    _sum_splits[rows, triton.cdiv(outputs, _SUMMED_COLUMNS)](
        parts, splits, weights.bias, out, out.stride(0), outputs, _SUMMED_COLUMNS, **early_launch()
    )
    return out


@triton.jit(do_not_specialize=["rows", "share"])
def _packed_linear(
    x, x_stride, parts, rows, share, codes, scales, offsets, table,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, FP8: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    own_rows, split = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    lines, live = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT), own_rows < rows
    start = split * share * DEPTH
    total = multiply(
        x + own_rows * x_stride, live, codes, scales, offsets, table,
        (lines % OUTPUTS).to(tl.int64), start, tl.minimum(start + share * DEPTH, INPUTS),
        INPUTS, GROUP, FP8, DEPTH,
    )  # fmt: skip
    places = (split * rows + own_rows)[None, :] * OUTPUTS + lines[:, None]
    tl.store(parts + places, total, live[None, :] & (lines < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    parts, splits, bias, out, out_stride,
    OUTPUTS: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """In a fixed order, which atomic additions would not keep."""
    wait_for_inputs(EARLY)
    row, columns = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, total = columns < OUTPUTS, tl.zeros([TILE], tl.float32)
    for first in range(0, splits, 8):
        numbers = (first + tl.arange(0, 8))[:, None]
        places = (numbers * tl.num_programs(0) + row) * OUTPUTS + columns[None, :]
        total += tl.sum(tl.load(parts + places, inside[None, :] & (numbers < splits), 0.0), 0)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + columns, total.to(out.dtype.element_ty), inside)


def suits_fp8_cores(x: Tensor, weights: Weights) -> bool:
    codes, scaling = weights.data, weights.scaling
    assert scaling is not None
    by_row = scaling.group >= scaling.inputs and scaling.scales.dtype == torch.float32
    aligned = not any(size % 16 for size in codes.shape)
    types = (codes.dtype, x.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    return types and by_row and aligned and architecture() >= 89


def _fp8_linear(x: Tensor, weights: Weights, out: Tensor) -> Tensor:
    """The activations are rounded to FP8 too, with a scale for each row."""
    assert weights.scaling is not None
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales, tile = x.new_empty((len(x), 1), dtype=torch.float32), 1 << (x.shape[1] - 1).bit_length()
    _round_to_fp8[(len(x),)](
        x, x.stride(0), codes, scales, x.shape[1], tile,
        num_warps=min(max(tile // 512, 1), 16), **early_launch(),
    )  # fmt: skip
    by_output = weights.scaling.scales.view(1, -1)
    return torch._scaled_mm(
        codes, weights.data.T, scales, by_output, weights.bias, out_dtype=out.dtype, out=out
    )


@triton.jit
def _round_to_fp8(
    x, x_stride, codes, scales, WIDTH: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr
):
    wait_for_inputs(EARLY)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    values = tl.load(x + row * x_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 0) / _FP8_HIGHEST, 1e-30)
    tl.store(scales + row, scale)
    rounded = (values / scale).to(codes.dtype.element_ty)
    tl.store(codes + row * WIDTH + columns, rounded, columns < WIDTH)
