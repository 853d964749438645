"""The ways in which one linear layer's codes and scales are stored."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tokenlane.engine.weights.quantized import (
    FP4_TABLE,
    SUPERBLOCK,
    Levels,
    Quantized,
    QuantizedMatrix,
    mx_scales,
    split_bits,
    whole_rows,
)
from tokenlane.engine.weights.schemes.declared import Scheme

# Beside `weight`. Scales for the activations go unused, since those keep more bits here.
PARTS = (
    "qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_shape", "weight_scale",
    "weight_scale_inv", "weight_scale_2", "weight_global_scale", "weight_zero_point",
    "weight_g_idx", "input_scale", "input_global_scale", "input_zero_point", "activation_scale",
)  # fmt: skip
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs among a word's nibbles

Parts = Mapping[str, Tensor]


def read_layer(parts: Parts, scheme: Scheme) -> QuantizedMatrix:
    """Raises `KeyError` for a part that is missing, and `ValueError` for one that does not fit."""
    if "qweight" in parts:
        return _awq(parts, scheme) if scheme.name == "AWQ" else _gptq(parts, scheme)
    codes = parts["weight_packed" if "weight_packed" in parts else "weight"]
    if codes.dtype == torch.int32:
        return _packed_integers(codes, parts, scheme)
    if codes.dtype == torch.uint8:
        return _fp4(codes, parts)
    if codes.dtype == torch.float8_e4m3fn or (codes.dtype == torch.int8 and scheme.name != "FP8"):
        return _bytes(codes, parts, scheme)
    raise ValueError(f"its codes have the dtype {codes.dtype}")


def _bytes(codes: Tensor, parts: Parts, scheme: Scheme) -> QuantizedMatrix:
    """FP8 or int8, with a scale for the tensor, or for each row, group or block."""
    outputs, inputs = codes.shape

    def by_row(values: Tensor) -> Tensor:
        grid = values.reshape(len(values) if values.ndim else 1, -1).float()
        return grid.repeat_interleave(_span(outputs, len(grid), scheme), 0)[:outputs]

    stored = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    scales = torch.exp2(by_row(stored) - 127) if stored.dtype == torch.uint8 else by_row(stored)
    zeros = by_row(parts["weight_zero_point"]) + 128 if "weight_zero_point" in parts else None
    if codes.dtype == torch.int8:
        return _grouped(
            (outputs, inputs),
            lambda rows: codes[rows].view(torch.uint8) ^ 128,
            8,
            scales,
            zeros,
            None,
            scheme,
        )
    if zeros is not None and (zeros != 128).any():
        raise ValueError("its FP8 codes have a zero point")
    return _grouped((outputs, inputs), lambda rows: codes[rows], 8, scales, None, None, scheme)


def _fp4(codes: Tensor, parts: Parts) -> QuantizedMatrix:
    """NVFP4, with FP8 scales and one more for the tensor, or MXFP4, with powers of two."""
    scales = parts["weight_scale"]
    if codes.ndim == 4:  # [experts, outputs, groups, bytes]
        codes, scales = codes.flatten(2).flatten(0, 1), scales.flatten(0, 1)
    outputs, inputs = len(codes), 2 * codes.shape[1]
    group = 32 if scales.dtype == torch.uint8 else 16
    if scales.shape != (outputs, inputs // group):
        raise ValueError(f"its scales are not one for each {group} weights")
    if group == 16:
        factor = (
            parts["weight_scale_2"].item()
            if "weight_scale_2" in parts
            else 1 / parts["weight_global_scale"].item()
        )
        coarse = torch.full((outputs, -(-inputs // SUPERBLOCK)), factor / 2)

    def read(rows: slice) -> Quantized:
        levels = mx_scales(scales[rows]) if group == 32 else Levels(scales[rows], coarse[rows])
        return Quantized(split_bits(codes[rows], 4), 4, group, levels, table=FP4_TABLE)

    return QuantizedMatrix((outputs, inputs), read)


def _packed_integers(words: Tensor, parts: Parts, scheme: Scheme) -> QuantizedMatrix:
    """Of compressed-tensors: codes lie along the inputs, and zero points along the outputs."""
    outputs, inputs = parts["weight_shape"].tolist()
    bits = 4 if words.shape[1] == -(-inputs // 8) else 8
    scales, zeros = parts["weight_scale"].expand(outputs, -1), parts.get("weight_zero_point")
    if zeros is not None:
        packed = zeros.dtype == torch.int32
        zeros = _fields(zeros.T, bits).T[:outputs] if packed else zeros.int() + (1 << bits - 1)
    return _grouped(
        (outputs, inputs),
        lambda rows: _fields(words[rows], bits)[:, :inputs],
        bits,
        scales,
        zeros,
        parts.get("weight_g_idx"),
        scheme,
    )


def _gptq(parts: Parts, scheme: Scheme) -> QuantizedMatrix:
    """Transposed. Codes lie along the inputs, and zero points along the outputs."""
    words, bits = parts["qweight"].T, scheme.bits
    zeros = (_fields(parts["qzeros"], bits).T + scheme.zero_bias) & (1 << bits) - 1
    shape = (len(words), words.shape[1] * 32 // bits)
    return _grouped(
        shape,
        lambda rows: _fields(words[rows], bits),
        bits,
        parts["scales"].T,
        zeros,
        parts.get("g_idx"),
        scheme,
    )


def _awq(parts: Parts, scheme: Scheme) -> QuantizedMatrix:
    """Transposed. Codes and zero points both lie along the outputs."""

    def by_output(words: Tensor) -> Tensor:
        return (
            _fields(words, 4).view(len(words), -1, 8).permute(1, 2, 0)[:, _AWQ_PLACES].flatten(0, 1)
        )

    def codes(rows: slice) -> Tensor:
        whole = by_output(words[:, rows.start // 8 : -(-rows.stop // 8)])
        return whole[rows.start % 8 :][: rows.stop - rows.start]

    words, zeros = parts["qweight"], by_output(parts["qzeros"]) if "qzeros" in parts else None
    return _grouped(
        (8 * words.shape[1], len(words)), codes, 4, parts["scales"].T, zeros, None, scheme
    )


def _grouped(
    shape: tuple[int, int],
    codes: Callable[[slice], Tensor],
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    group_of_input: Tensor | None,
    scheme: Scheme,
) -> QuantizedMatrix:
    """A weight is scale * (code - zero). Scales and zeros are [outputs, groups]."""
    (outputs, inputs), groups = shape, scales.shape[1]
    if len(scales) != outputs:
        raise ValueError(f"it has {outputs} outputs, but scales for {len(scales)}")
    span = _span(inputs, groups, scheme)
    # A group such as 96 is cut into powers of two.
    group, copies = (
        (whole_rows(inputs), 1) if groups == 1 else (span & -span, span // (span & -span))
    )
    if group < 16:
        raise ValueError(f"its groups of {span} are no multiple of 16")
    order = _order_of(group_of_input, inputs, span)
    symmetric = zeros is None or bool((zeros == 1 << bits - 1).all())

    def levels(values: Tensor) -> Levels:
        return Levels(values.repeat_interleave(copies, 1)[:, : -(-inputs // group)])

    def read(rows: slice) -> Quantized:
        sorted_codes = codes(rows) if order is None else codes(rows).index_select(1, order)
        if symmetric or zeros is None:
            return Quantized(sorted_codes, bits, group, levels(scales[rows]))
        own = scales[rows].float()  # in which the offsets are exact
        return Quantized(
            sorted_codes, bits, group, levels(own), levels(-own * zeros.expand_as(scales)[rows])
        )

    return QuantizedMatrix(shape, read, order)


def _order_of(group_of_input: Tensor | None, inputs: int, span: int) -> Tensor | None:
    """Quantizing in the order of the activations' sizes scatters each group over the inputs."""
    if group_of_input is None or (group_of_input < 0).all():
        return None
    groups, order = group_of_input.long().sort(stable=True)
    if not torch.equal(groups, torch.arange(inputs) // span):
        raise ValueError("its `g_idx` makes groups of uneven sizes")
    return None if torch.equal(order, torch.arange(inputs)) else order


def _span(size: int, count: int, scheme: Scheme) -> int:
    """How many of `size` weights each of `count` scales covers. The last may cover fewer."""
    for span in (*scheme.spans, max(size // count, 1)):
        if span > 0 and -(-size // span) == count:
            return span
    raise ValueError(f"{count} scales do not divide its {size} weights")


def _fields(words: Tensor, bits: int) -> Tensor:
    """The codes in each row of int32, the lowest first."""
    data = (
        words.clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
        .view(len(words), -1)
    )
    return split_bits(data, bits) if bits < 8 else data
