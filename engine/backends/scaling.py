"""Quantized weights as torch and the Triton kernels hold them: in rows, with plain scales."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.weights.pieces import map_pieces
from tokenlane.engine.weights.quantized import (
    Quantization,
    Quantized,
    QuantizedMatrix,
    quantize,
    whole_rows,
)

_GROUPS = {"int4": 64, "int8": 128}  # FP8 has one scale for a whole row.


@dataclass(frozen=True, slots=True)
class Scaling:
    """What turns codes [..., outputs, inputs] into weights: code * scale + offset.

    Codes are int8, float8_e4m3fn, or uint8 with two in a byte, the first in its low half.
    """

    inputs: int
    group: int  # a power of two. The last group of a row may be cut short.
    scales: Tensor  # [..., outputs, groups]
    offsets: Tensor | None = None  # likewise
    table: Tensor | None = None  # fp32 [16]: what 4-bit codes stand for, if not for 0 to 15

    def of_rows(self, rows: slice | Tensor) -> "Scaling":
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, scales=self.scales[rows], offsets=offsets)


def in_rows(matrix: Quantized, device: torch.device) -> tuple[Tensor, Scaling]:
    """Codes of 5 or 6 bits take a byte each, and scales of two levels become fp32."""
    scales, offsets = (
        x and (x.fine if x.coarse is None else x.product(matrix.group)).to(device).contiguous()
        for x in (matrix.scales, matrix.offsets)
    )
    assert isinstance(scales, Tensor)
    codes, inputs, half = matrix.codes.to(device), matrix.codes.shape[-1], 1 << matrix.bits - 1
    table = None
    if matrix.bits == 4:
        codes = functional.pad(codes, (0, inputs % 2))
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
        if offsets is None:
            table = torch.tensor(matrix.table or range(-half, half), device=device).float()
    elif codes.dtype == torch.uint8:
        shifted = offsets is None or matrix.bits == 8
        codes = (codes - half * shifted).view(torch.int8)
        if shifted and offsets is not None:
            offsets = offsets.float() + half * scales.float()
    return codes.contiguous(), Scaling(inputs, matrix.group, scales, offsets, table)


def read_in_rows(matrix: QuantizedMatrix, device: torch.device) -> tuple[Tensor, Scaling]:
    codes, scalings = zip(
        *map_pieces(lambda rows: in_rows(matrix.read(rows), device), matrix.shape), strict=True
    )
    offsets = [each.offsets for each in scalings if each.offsets is not None]
    return torch.cat(codes), replace(
        scalings[0],
        scales=torch.cat([each.scales for each in scalings]),
        offsets=torch.cat(offsets) if offsets else None,
    )


def quantize_in_rows(weight: Tensor, kind: Quantization) -> tuple[Tensor, Scaling]:
    group = _GROUPS.get(kind) or whole_rows(weight.shape[-1])
    return in_rows(quantize(weight, kind, group), weight.device)


def dequantize(codes: Tensor, scaling: Scaling) -> Tensor:
    """In fp32."""

    def for_each_input(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(scaling.group, -1)[..., : scaling.inputs]

    if codes.dtype == torch.uint8:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)[..., : scaling.inputs]
    values = codes.float() if scaling.table is None else scaling.table[codes.int()]
    values *= for_each_input(scaling.scales)
    return values if scaling.offsets is None else values.add_(for_each_input(scaling.offsets))
