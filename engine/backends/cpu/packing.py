"""Packs matrices into the panels that panels.h describes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.backends.cpu.arena import Arena
from tokenlane.engine.backends.cpu.kernels.binding import DEPTH_UNIT, PANEL, Format, Layout
from tokenlane.engine.backends.operands import LowRank, Weights
from tokenlane.engine.weights.pieces import map_pieces
from tokenlane.engine.weights.quantized import SUPERBLOCK, Levels, Quantized, QuantizedMatrix

_NUMBERS = {
    torch.bfloat16: Format.BF16,
    torch.float16: Format.FP16,
    torch.float32: Format.FP32,
    torch.float8_e4m3fn: Format.FP8,
    torch.int8: Format.INT8,
}
_CODES = {4: Format.INT4, 5: Format.INT5, 6: Format.INT6, 8: Format.INT8}


@dataclass(frozen=True, slots=True, kw_only=True)
class Panels(Weights):
    """`data` is bytes, [panels, a panel's bytes]."""

    layout: Layout
    shape: tuple[int, int]  # outputs, inputs
    exceptions: Tensor | None = None  # which `layout` points to


def padded(size: int, unit: int) -> int:
    return size + -size % unit


def fits(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether that dtype holds every one of its values."""

    def same(rows: slice) -> bool:
        return torch.equal(weight[rows].to(dtype).to(weight.dtype), weight[rows])

    return same(slice(0, 1)) and all(map_pieces(same, weight.shape))


def plain_steps(rows: Tensor) -> Tensor:
    """[panels, steps, PANEL] of words, or of single weights in fp16."""
    word = torch.int16 if rows.dtype == torch.float16 else torch.int32
    return _across(_pad(rows, padded(rows.shape[1], DEPTH_UNIT)).view(word))


def pack_plain(weight: Tensor, dtype: torch.dtype, arena: Arena) -> Panels:
    outputs, inputs = weight.shape
    layout = Layout(
        format=_NUMBERS[dtype], panel_bytes=padded(inputs, DEPTH_UNIT) * PANEL * dtype.itemsize
    )
    panels = arena.zeros((padded(outputs, PANEL) // PANEL, layout.panel_bytes), torch.uint8)

    def pack(rows: slice) -> None:
        steps = plain_steps(weight[rows].to(dtype))
        panels_of(rows, panels).view(steps.dtype).view(steps.shape).copy_(steps)

    map_pieces(pack, weight.shape, PANEL)
    return Panels(panels, None, layout=layout, shape=(outputs, inputs))


def pack_quantized(matrix: QuantizedMatrix, arena: Arena) -> Panels:
    sample = matrix.read(slice(0, 1))
    runs = _superblocks(sample)
    run_bytes = [sum(part.numel() for part in run) for run in runs]
    layout = Layout(
        format=_format_of(sample),
        group=min(sample.group, SUPERBLOCK),
        fine=_NUMBERS[sample.scales.fine.dtype],
        coarse=Format.ABSENT
        if sample.scales.coarse is None
        else _NUMBERS[sample.scales.coarse.dtype],
        has_offsets=sample.offsets is not None,
        superblock_bytes=sum(part.shape[2] for part in runs[0]),
        panel_bytes=sum(run_bytes),
        table=tuple(value + 128 for value in sample.table or ()),
    )
    panels = arena.zeros((padded(matrix.shape[0], PANEL) // PANEL, layout.panel_bytes), torch.uint8)

    def pack(rows: slice) -> None:
        places = panels_of(rows, panels).split_with_sizes(run_bytes, 1)
        for run, place in zip(_superblocks(matrix.read(rows)), places, strict=True):
            torch.cat(run, 2, out=place.view(*run[0].shape[:2], -1))

    map_pieces(pack, matrix.shape, PANEL)
    return Panels(panels, None, order=matrix.order, layout=layout, shape=matrix.shape)


def pack_low_rank(matrices: LowRank, dtype: torch.dtype, arena: Arena) -> LowRank:
    """Each as [panels, inputs, PANEL]. Their sizes are evened out, to fit fp16's range."""
    peaks = [x.abs().max().clamp(min=1e-20) for x in matrices]
    factor = torch.exp2((peaks[1] / peaks[0]).log2().div(2).round())
    strips = (_across(_pad(x, x.shape[1])) for x in (matrices[0] * factor, matrices[1] / factor))
    return LowRank(*(arena.zeros(x.shape, dtype).copy_(x) for x in strips))


def panels_of(rows: slice, panels: Tensor) -> Tensor:
    return panels[rows.start // PANEL : -(-rows.stop // PANEL)]


def _format_of(matrix: Quantized) -> Format:
    if matrix.codes.dtype == torch.float8_e4m3fn:
        return Format.FP8
    return Format.TABLE4 if matrix.table else _CODES[matrix.bits]


def _superblocks(matrix: Quantized) -> list[list[Tensor]]:
    """The whole ones, and the last if it is short. Their parts are bytes [panels, count, size]."""
    depth = padded(matrix.codes.shape[1], DEPTH_UNIT)
    whole, rest = divmod(depth, SUPERBLOCK)
    # Each part as [panels, bytes], with the bytes that it has in a whole superblock.
    parts = [
        x
        for levels in (matrix.scales, matrix.offsets)
        if levels
        for x in _levels(levels, matrix.group, depth)
    ]
    parts.append((_codes(matrix, depth), SUPERBLOCK * PANEL * matrix.bits // 8))
    runs = [[part[:, : whole * size].unflatten(1, (whole, size)) for part, size in parts]] * bool(
        whole
    )
    return runs + [[part[:, None, whole * size :] for part, size in parts]] * bool(rest)


def _levels(levels: Levels, group: int, depth: int) -> list[tuple[Tensor, int]]:
    fine = levels.fine
    if group > SUPERBLOCK:
        fine = fine.repeat_interleave(group // SUPERBLOCK, 1)[:, : -(-depth // SUPERBLOCK)]
    found = []
    for values, span in ((levels.coarse, SUPERBLOCK), (fine, min(group, SUPERBLOCK))):
        if values is not None:
            strips = _across(_pad(values, -(-depth // span))).contiguous().view(torch.uint8)
            found.append((strips.flatten(1), SUPERBLOCK // span * strips.shape[2]))
    return found


def _codes(matrix: Quantized, depth: int) -> Tensor:
    codes = _pad(matrix.codes, depth)
    if codes.dtype == torch.float8_e4m3fn:
        return _across(codes.view(torch.uint8)).flatten(1)
    steps = _across(codes.view(torch.int32)).contiguous()
    if extra := matrix.bits % 4:
        high = (steps >> 4 & 0x03030303).unflatten(1, (-1, 8 // extra))
        high = (high << torch.arange(0, 8, extra, dtype=torch.int32)[:, None]).sum(
            2, keepdim=True, dtype=torch.int32
        )
        steps &= 0x0F0F0F0F
    if matrix.bits < 8:
        steps = torch.add(steps[:, 0::2], steps[:, 1::2], alpha=16)
    if extra:
        steps = torch.cat((steps.unflatten(1, (-1, 4 // extra)), high), 2)
    return steps.flatten(1).view(torch.uint8)


def _pad(rows: Tensor, width: int) -> Tensor:
    """To whole panels of this width, with zeros."""
    margins = (0, width - rows.shape[1], 0, -len(rows) % PANEL)
    return (functional.pad(rows, margins) if any(margins) else rows).contiguous()


def _across(rows: Tensor) -> Tensor:
    """[outputs, width] to [panels, width, PANEL]."""
    return rows.view(-1, PANEL, rows.shape[1]).transpose(1, 2)
