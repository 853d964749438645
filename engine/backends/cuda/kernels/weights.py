"""Reading tiles of a weight matrix, which stays in the form that it is packed in."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlane.engine.backends.operands import Weights

_UNPACKED_OUTPUTS, _UNPACKED_INPUTS = 16, 256


def describe(weights: Weights) -> tuple[Any, ...]:
    """A kernel's arguments for them: codes, scales, offsets, table, inputs, group, and if FP8."""
    codes, scaling = weights.data, weights.scaling
    if scaling is None:
        return codes, None, None, None, codes.shape[-1], 1, False
    fp8 = codes.dtype == torch.float8_e4m3fn  # As bytes, since Triton refuses the type on Ampere.
    tensors = (codes.view(torch.int8) if fp8 else codes, scaling.scales, scaling.offsets)
    return *tensors, scaling.table, scaling.inputs, scaling.group, fp8


def unpack(weights: Weights, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs], for a product of so many rows that a library's is faster than ours."""
    assert weights.scaling is not None
    outputs, inputs = len(weights.data), weights.scaling.inputs
    out = weights.data.new_empty((outputs, inputs), dtype=dtype)
    grid = triton.cdiv(inputs, _UNPACKED_INPUTS), triton.cdiv(outputs, _UNPACKED_OUTPUTS)
    _unpack[grid](out, *describe(weights), outputs, _UNPACKED_OUTPUTS, _UNPACKED_INPUTS)
    return out


@triton.jit
def _unpack(
    out, codes, scales, offsets, table, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    FP8: tl.constexpr, OUTPUTS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    first, lines = tl.program_id(0) * DEPTH, tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    wrapped, inputs = (lines % OUTPUTS).to(tl.int64), (first + tl.arange(0, DEPTH))[None, :]
    tile = weight_tile(codes, scales, offsets, table, wrapped, first, INPUTS, GROUP, FP8, DEPTH)
    inside = (lines < OUTPUTS)[:, None] & (inputs < INPUTS)
    tl.store(out + wrapped[:, None] * INPUTS + inputs, tile.to(out.dtype.element_ty), inside)


@triton.jit
def weight_tile(
    codes, scales, offsets, table, lines, first,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, FP8: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[lines, DEPTH] weights, from the input `first` on. Those past the last input are finite."""
    if codes.dtype.element_ty == tl.uint8:
        pairs = _load(codes, lines, first // 2, (INPUTS + 1) // 2, DEPTH // 2)
        tile = tl.interleave(pairs & 15, pairs >> 4)
        if table is not None:
            tile = tl.load(table + tile.to(tl.int32))
    else:
        tile = _load(codes, lines, first, INPUTS, DEPTH)
        if FP8:  # Its sign, exponent and fraction, moved into an fp16, give 2**-8 of its value.
            bits = (tile.to(tl.int16) << 7) & -0x4001
            tile = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    if scales is not None:
        tile = tile.to(tl.float32) * _by_group(scales, lines, first, INPUTS, GROUP, DEPTH)
        if offsets is not None:
            tile += _by_group(offsets, lines, first, INPUTS, GROUP, DEPTH)
    return tile


@triton.jit
def _by_group(values, lines, first, INPUTS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr):
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    if GROUP >= DEPTH:
        spread = _load(values, lines, first // GROUP, groups, 1).to(tl.float32)
    else:
        loaded = _load(values, lines, first // GROUP, groups, DEPTH // GROUP).to(tl.float32)
        repeated = tl.broadcast_to(loaded[:, :, None], (lines.shape[0], DEPTH // GROUP, GROUP))
        spread = tl.reshape(repeated, (lines.shape[0], DEPTH))
    return spread


@triton.jit
def _load(matrix, lines, first, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    columns = (first + tl.arange(0, COUNT))[None, :]
    if WIDTH % COUNT == 0:
        tile = tl.load(matrix + lines[:, None] * WIDTH + columns)
    else:
        tile = tl.load(matrix + lines[:, None] * WIDTH + columns, columns < WIDTH, 0)
    return tile


@triton.jit
def multiply(
    x, live, codes, scales, offsets, table, lines, start, end,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, FP8: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """fp32 [lines, rows] over the inputs [start, end). `x` points at the start of each row.

    The weights are the first factor, which tensor cores can take from registers.
    """
    total = tl.zeros([lines.shape[0], x.shape[0]], tl.float32)
    for step in range(start // DEPTH, tl.cdiv(end, DEPTH)):
        first = step * DEPTH
        inputs, inside = (first + tl.arange(0, DEPTH))[:, None], live[None, :]
        if INPUTS % DEPTH != 0:
            inside &= inputs < INPUTS
        activations = tl.load(x[None, :] + inputs, inside, 0.0)
        tile = weight_tile(codes, scales, offsets, table, lines, first, INPUTS, GROUP, FP8, DEPTH)
        total = tl.dot(tile.to(activations.dtype), activations, total, input_precision="ieee")
    return total
