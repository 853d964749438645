"""Quantized matrices: small codes, with a scale and perhaps an offset for each group of inputs.

Every kind of file is read into this one form, with its values unchanged, and backends pack it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenlane.pipeline.errors import ConfigError

Quantization = Literal["int4", "int8", "fp8"]

SUPERBLOCK = 256
FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of E2M1

_LEAST_SCALE = 2.0**-24  # that fp16 holds


class Levels(NamedTuple):
    """A number for each group of inputs. Many formats store it as a product, to save bits."""

    fine: Tensor  # [..., outputs, groups]
    coarse: Tensor | None = None  # [..., outputs, superblocks]

    def product(self, group: int) -> Tensor:
        """In fp32."""
        if self.coarse is None:
            return self.fine.float()
        spread = self.coarse.float().repeat_interleave(SUPERBLOCK // group, -1)
        return self.fine.float() * spread[..., : self.fine.shape[-1]]


@dataclass(frozen=True, slots=True)
class Quantized:
    """With offsets, a weight is scale * code + offset. Without, it is scale * value.

    A value is the code's entry in `table`, the code itself if that is FP8, or else the code less
    half of its range.
    """

    codes: Tensor  # [..., outputs, inputs]: uint8 with one in a byte, or float8_e4m3fn
    bits: int  # 4, 5, 6 or 8
    group: int  # a power of two, from 16 up. The last group of a row may be cut short.
    scales: Levels
    offsets: Levels | None = None  # in the same dtypes
    table: tuple[int, ...] | None = None  # for 4 bits


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """It is read a few rows at a time, so that no unpacked copy of it is ever held."""

    shape: tuple[int, int]  # outputs, inputs
    read: Callable[[slice], Quantized]
    order: Tensor | None = None  # the input that each of its columns meets, if they are shuffled


Matrix = Tensor | QuantizedMatrix


def check_finite(name: str, matrix: Quantized) -> Quantized:
    """Any bits are valid codes, so damage shows only in the scales."""
    for levels in (*matrix.scales, *(matrix.offsets or ())):
        if (
            levels is not None
            and levels.is_floating_point()
            and not levels.float().isfinite().all()
        ):
            raise ConfigError(f"`{name}` is damaged: its scales are not all finite")
    return matrix


def whole_rows(inputs: int) -> int:
    """The group that gives each row one scale."""
    return max(1 << (inputs - 1).bit_length(), 32)


def mx_scales(exponents: Tensor) -> Levels:
    """MXFP4's E8M0 bytes, halved to suit `FP4_TABLE`."""
    return Levels(torch.exp2(exponents.double() - 128).bfloat16())


def quantize(weight: Tensor, kind: Quantization, group: int) -> Quantized:
    """Rounds each weight to the nearest that its group can hold."""
    inputs = weight.shape[-1]
    padding = -inputs % group if group < inputs else 0
    groups = functional.pad(weight.float(), (0, padding)).unflatten(-1, (-(-inputs // group), -1))
    offsets = None
    if kind == "int4":
        least = groups.amin(-1, keepdim=True).half()
        scales = ((groups.amax(-1, keepdim=True) - least) / 15).clamp(min=_LEAST_SCALE).half()
        codes = ((groups - least) / scales).round_().clamp_(0, 15).to(torch.uint8)
        offsets = Levels(least[..., 0])
    elif kind == "int8":
        scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=_LEAST_SCALE).half()
        codes = (groups / scales).round_().clamp_(-127, 127).add_(128).to(torch.uint8)
    else:
        scales = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=_LEAST_SCALE)
        codes = (groups / scales).to(torch.float8_e4m3fn)
    bits = 4 if kind == "int4" else 8
    return Quantized(codes.flatten(-2)[..., :inputs], bits, group, Levels(scales[..., 0]), offsets)


def split_bits(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """One field in each byte. Each `run` bytes give all their lowest fields, then the next ones."""
    if (bits, run) == (4, 1):  # Stacking single bytes is slow.
        pairs = data.to(torch.int16, memory_format=torch.contiguous_format)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    word = next(x for x in (torch.int64, torch.int32, torch.uint8) if run % x.itemsize == 0)
    words = data.clone(memory_format=torch.contiguous_format).view(-1).view(word)
    mask = int.from_bytes(bytes([(1 << bits) - 1] * word.itemsize))
    fields = [
        (words >> at).bitwise_and_(mask).view(-1, run // word.itemsize) for at in range(0, 8, bits)
    ]
    return torch.stack(fields, 1).view(torch.uint8).view(*data.shape[:-1], -1)
