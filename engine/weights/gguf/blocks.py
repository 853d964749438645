"""GGUF's quantized types as codes and scales. The `gguf` package only gives their products."""

from collections.abc import Callable

import gguf
import torch
from torch import Tensor

from tokenlane.engine.weights.quantized import FP4_TABLE, Levels, Quantized, mx_scales, split_bits

# Each function takes bytes [rows, blocks, a block's bytes].


def _half(field: Tensor) -> Tensor:
    return field.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.float16)


def _signed(field: Tensor) -> Tensor:
    return field.flatten(1).view(torch.int8)


def _nibbles(field: Tensor, run: int) -> Tensor:
    return split_bits(field, 4, run).flatten(1)


def _with_high_bits(low: Tensor, high: Tensor) -> Tensor:
    return low.add_(high.flatten(1), alpha=16)


def _q4_0(blocks: Tensor) -> Quantized:
    scale, codes = blocks.split_with_sizes((2, 16), -1)
    return Quantized(_nibbles(codes, 16), 4, 32, Levels(_half(scale)))


def _q4_1(blocks: Tensor) -> Quantized:
    scale, offset, codes = blocks.split_with_sizes((2, 2, 16), -1)
    return Quantized(_nibbles(codes, 16), 4, 32, Levels(_half(scale)), Levels(_half(offset)))


def _q5_0(blocks: Tensor) -> Quantized:
    scale, high, low = blocks.split_with_sizes((2, 4, 16), -1)
    codes = _with_high_bits(_nibbles(low, 16), split_bits(high, 1))
    return Quantized(codes, 5, 32, Levels(_half(scale)))


def _q5_1(blocks: Tensor) -> Quantized:
    scale, offset, high, low = blocks.split_with_sizes((2, 2, 4, 16), -1)
    codes = _with_high_bits(_nibbles(low, 16), split_bits(high, 1))
    return Quantized(codes, 5, 32, Levels(_half(scale)), Levels(_half(offset)))


def _q8_0(blocks: Tensor) -> Quantized:
    scale, codes = blocks.split_with_sizes((2, 32), -1)
    return Quantized(codes.flatten(1) ^ 128, 8, 32, Levels(_half(scale)))


def _q2_k(blocks: Tensor) -> Quantized:
    fine, codes, scale, least = blocks.split_with_sizes((16, 64, 2, 2), -1)
    levels = Levels(_signed(fine & 15), _half(scale)), Levels(_signed(fine >> 4), -_half(least))
    return Quantized(split_bits(codes, 2, 32).flatten(1), 4, 16, *levels)


def _q3_k(blocks: Tensor) -> Quantized:
    high, low, fine_low, fine_high, scale = blocks.split_with_sizes((32, 64, 8, 4, 2), -1)
    codes = split_bits(low, 2, 32) + split_bits(high, 1, 32) * 4 + 4  # from -4, so that 8 is 0
    fine = _with_high_bits(_nibbles(fine_low, 8), split_bits(fine_high, 2, 4))
    return Quantized(codes.flatten(1), 4, 16, Levels(_signed(fine) - 32, _half(scale)))


def _k_levels(header: Tensor) -> tuple[Levels, Levels]:
    """Eight scales and eight minima of 6 bits. The last four of each are split over two bytes."""
    scale, least, scales, minima, rest = header.split_with_sizes((2, 2, 4, 4, 4), -1)
    scales = torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), -1)
    minima = torch.cat((minima & 63, rest >> 4 | minima >> 6 << 4), -1)
    return Levels(_signed(scales), _half(scale)), Levels(_signed(minima), -_half(least))


def _q4_k(blocks: Tensor) -> Quantized:
    header, codes = blocks.split_with_sizes((16, 128), -1)
    return Quantized(_nibbles(codes, 32), 4, 32, *_k_levels(header))


def _q5_k(blocks: Tensor) -> Quantized:
    header, high, low = blocks.split_with_sizes((16, 32, 128), -1)
    codes = _with_high_bits(_nibbles(low, 32), split_bits(high, 1, 32))
    return Quantized(codes, 5, 32, *_k_levels(header))


def _q6_k(blocks: Tensor) -> Quantized:
    low, high, fine, scale = blocks.split_with_sizes((128, 64, 16, 2), -1)
    codes = _with_high_bits(_nibbles(low, 64), split_bits(high, 2, 32))
    return Quantized(codes, 6, 16, Levels(_signed(fine), _half(scale)))


def _iq4_nl(blocks: Tensor) -> Quantized:
    scale, codes = blocks.split_with_sizes((2, 16), -1)
    table = gguf.quants.IQ4_NL.kvalues
    return Quantized(_nibbles(codes, 16), 4, 32, Levels(_half(scale)), table=table)


def _iq4_xs(blocks: Tensor) -> Quantized:
    scale, fine_high, fine_low, codes = blocks.split_with_sizes((2, 2, 4, 128), -1)
    fine = _with_high_bits(_nibbles(fine_low, 1), split_bits(fine_high, 2))
    scales = Levels(_signed(fine) - 32, _half(scale))
    return Quantized(_nibbles(codes, 16), 4, 32, scales, table=gguf.quants.IQ4_NL.kvalues)


def _mxfp4(blocks: Tensor) -> Quantized:
    exponent, codes = blocks.split_with_sizes((1, 16), -1)
    return Quantized(_nibbles(codes, 16), 4, 32, mx_scales(exponent.flatten(1)), table=FP4_TABLE)


Reader = Callable[[Tensor], Quantized]

PACKED: dict[str, Reader] = {
    "Q4_0": _q4_0, "Q5_0": _q5_0, "Q5_1": _q5_1, "Q8_0": _q8_0, "Q4_K": _q4_k, "Q5_K": _q5_k,
    "Q6_K": _q6_k, "IQ4_NL": _iq4_nl, "IQ4_XS": _iq4_xs, "MXFP4": _mxfp4,
}  # fmt: skip
# These go into the layout for 4 bits, which holds their values but is not always as small.
AS_4_BITS: dict[str, Reader] = {"Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_1": _q4_1}
