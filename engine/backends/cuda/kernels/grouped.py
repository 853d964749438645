"""Products in which each row has its own choice of matrix: experts, and LoRA adapters.

The rows are sorted by that choice on the device, and the host never learns it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.backends.cuda.kernels import weights as packed
from tokenlane.engine.backends.cuda.kernels.launching import (
    architecture,
    early_launch,
    wait_for_inputs,
)
from tokenlane.engine.backends.cuda.kernels.linear import tiling_for
from tokenlane.engine.backends.cuda.kernels.weights import multiply
from tokenlane.engine.backends.operands import Weights

_MOST_TORCH_GROUPS = 1023


@dataclass(frozen=True, slots=True)
class Groups:
    """Choices in the order of their matrices."""

    order: Tensor  # [choices] the place that each had before
    bounds: Tensor  # int32 [matrices + 1]: where each matrix's choices begin

    @classmethod
    def sort(cls, choices: Tensor, matrices: int) -> "Groups":
        """A choice of -1 is in no group."""
        ordered, order = choices.flatten().sort()
        numbers = torch.arange(matrices + 1, dtype=choices.dtype, device=choices.device)
        return cls(order, torch.searchsorted(ordered, numbers, out_int32=True))


def mix_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    inputs: Sequence[Weights],
    activate: Callable[..., Tensor],
    down: Weights,
    *,
    by_torch: bool = False,
) -> Tensor:
    """`choices` and `shares` are [rows, experts for each]. Weights are [experts, outputs, ...]."""
    groups, (rows, each) = Groups.sort(choices, len(down.data)), choices.shape
    results = x.new_empty(rows * each, down.data.shape[1])
    if by_torch:
        product, gathered = partial(_torch_product, groups), x[groups.order // each]
        activated = activate(*(product(gathered, weights) for weights in inputs))
        results.index_copy_(0, groups.order, product(activated, down))
    else:
        widened = [x.new_empty(rows * each, weights.data.shape[1]) for weights in inputs]
        for weights, out in zip(inputs, widened, strict=True):
            grouped_linear(x, weights, groups, out, gather=each)
        grouped_linear(activate(*widened), down, groups, results, scatter=True)
    return torch.bmm(shares[:, None].to(x.dtype), results.unflatten(0, (rows, each)))[:, 0]


def suits_torch(weights: Weights) -> bool:
    """With other types, and on other cards, its grouped product loops on the host."""
    matrices, *widths = (data := weights.data).shape
    plain = data.dtype == torch.bfloat16 and weights.bias is None and weights.order is None
    fits = matrices <= _MOST_TORCH_GROUPS and not any(width % 8 for width in widths)
    return plain and fits and architecture() // 10 in (9, 10)


def _torch_product(groups: Groups, x: Tensor, weights: Weights) -> Tensor:
    return functional.grouped_mm(x, weights.data.mT, offs=groups.bounds[1:])


def add_adapters(x: Tensor, groups: Groups, shrink: Weights, expand: Weights, out: Tensor) -> None:
    """Adds each row's B(Ax). `expand` holds B times its scale. Lower ranks are padded with 0."""
    low = x.new_empty(len(x), shrink.data.shape[1])
    grouped_linear(x, shrink, groups, low, gather=1)
    grouped_linear(low, expand, groups, out, scatter=True, add=True)


def grouped_linear(
    x: Tensor,
    weights: Weights,
    groups: Groups,
    out: Tensor,
    *,
    gather: int = 0,
    scatter: bool = False,
    add: bool = False,
) -> None:
    """`x` and `out` have a row for each choice, in the groups' order.

    With `gather`, `x` is unsorted, and a row serves so many choices. With `scatter`, so is `out`.
    """
    (matrices, outputs, _), choices = weights.data.shape, len(groups.order)
    if weights.order is not None:
        x = x[:, weights.order]
    tiling = tiling_for(choices // matrices, x.element_size())
    tiles = min(choices // tiling.rows + matrices, choices)  # Each group may end in a part of one.
    _grouped_linear[tiles, triton.cdiv(outputs, tiling.outputs)](
        x, x.stride(0), out, out.stride(0), groups.order, groups.bounds, weights.bias,
        *packed.describe(weights), outputs, matrices, triton.next_power_of_2(matrices),
        gather, scatter, add, *tiling[:3],
        num_warps=tiling.warps, num_stages=tiling.stages, **early_launch(),
    )  # fmt: skip


@triton.jit
def _grouped_linear(
    x, x_stride, out, out_stride, order, bounds, bias, codes, scales, offsets, table,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, FP8: tl.constexpr, OUTPUTS: tl.constexpr,
    MATRICES: tl.constexpr, MATRICES_TILE: tl.constexpr,
    GATHER: tl.constexpr, SCATTER: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The grid has as many tiles as any choice could need, and each finds its own group."""
    wait_for_inputs(EARLY)
    tile, numbers = tl.program_id(0), tl.arange(0, MATRICES_TILE)
    starts = tl.load(bounds + numbers, numbers < MATRICES, 0)
    counts = tl.cdiv(tl.load(bounds + 1 + numbers, numbers < MATRICES, 0) - starts, ROWS)
    earlier = tl.cumsum(counts, 0) <= tile
    matrix = tl.sum(earlier.to(tl.int32), 0)
    if matrix >= MATRICES:
        return
    first = tl.load(bounds + matrix) + (tile - tl.sum(tl.where(earlier, counts, 0), 0)) * ROWS
    places = (first + tl.arange(0, ROWS)).to(tl.int64)
    live = places < tl.load(bounds + matrix + 1)
    sources, targets, unsorted = places, places, tl.load(order + places, live, 0)
    if GATHER:
        sources = unsorted // GATHER
    if SCATTER:
        targets = unsorted
    outputs = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    lines = matrix.to(tl.int64) * OUTPUTS + outputs % OUTPUTS
    total = multiply(
        x + sources * x_stride, live, codes, scales, offsets, table, lines, 0, INPUTS,
        INPUTS, GROUP, FP8, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)[:, None]
    written = out + targets[None, :] * out_stride + outputs[:, None]
    inside = live[None, :] & (outputs < OUTPUTS)[:, None]
    if ADD:
        total += tl.load(written, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # Warps can hold copies of an element, and all must read it first.
    tl.store(written, total.to(out.dtype.element_ty), inside)
