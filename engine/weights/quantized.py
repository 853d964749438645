"""Quantized matrices: small codes, with a scale and perhaps an offset for each group of inputs."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Quantization = Literal["int4", "int8", "fp8"]

_GROUPS = {"int4": 64, "int8": 128}  # FP8 has one scale for a whole row.
_LEAST_SCALE = 2.0**-24  # that fp16 holds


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


def quantize(weight: Tensor, kind: Quantization) -> tuple[Tensor, Scaling]:
    """Rounds each weight to the nearest that its group can hold."""
    inputs = weight.shape[-1]
    group = _GROUPS.get(kind, 1 << (inputs - 1).bit_length())
    padding = 0 if kind == "fp8" else -inputs % group
    groups = functional.pad(weight.float(), (0, padding)).unflatten(-1, (-(-inputs // group), -1))
    if kind == "int4":
        least, most = groups.aminmax(dim=-1, keepdim=True)
        offsets, scales = least.half(), ((most - least) / 15).clamp(min=_LEAST_SCALE).half()
        codes = ((groups - offsets) / scales).round_().clamp_(0, 15).to(torch.uint8).flatten(-2)
        pairs = (codes[..., 0::2] | codes[..., 1::2] << 4)[..., : (inputs + 1) // 2]
        return pairs.contiguous(), Scaling(inputs, group, scales[..., 0], offsets[..., 0])
    dtype, highest = (torch.int8, 127) if kind == "int8" else (torch.float8_e4m3fn, 448)
    scales = (groups.abs().amax(-1, keepdim=True) / highest).clamp(min=_LEAST_SCALE)
    scaled = (groups / scales).flatten(-2)[..., :inputs]
    codes = (scaled.round() if kind == "int8" else scaled).to(dtype)
    return codes.contiguous(), Scaling(inputs, group, scales[..., 0])


def dequantize(codes: Tensor, scaling: Scaling) -> Tensor:
    """In fp32."""

    def for_each_input(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(scaling.group, -1)[..., : scaling.inputs]

    if codes.dtype == torch.uint8:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)[..., : scaling.inputs]
    values = codes.float() if scaling.table is None else scaling.table[codes.int()]
    values *= for_each_input(scaling.scales)
    return values if scaling.offsets is None else values.add_(for_each_input(scaling.offsets))
