"""Putting matrices together and taking them apart, by their outputs. Quantized ones stay unread."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from tokenlane.engine.weights.quantized import Levels, Matrix, Quantized, QuantizedMatrix


def kind_of(matrix: Matrix) -> Hashable:
    """Matrices of one kind can be concatenated."""
    if isinstance(matrix, Tensor):
        return matrix.dtype
    row = matrix.read(slice(0, 1))
    dtypes = tuple(x if x is None else x.dtype for x in (row.codes, *row.scales))
    order = None if matrix.order is None else tuple(matrix.order.tolist())
    return row.bits, row.group, row.offsets is None, row.table, dtypes, order


def concatenate(matrices: Sequence[Matrix]) -> Matrix:
    """Of one kind, with one's outputs after another's."""
    if len(matrices) == 1:
        return matrices[0]
    if not (parts := [x for x in matrices if isinstance(x, QuantizedMatrix)]):
        return torch.cat([x for x in matrices if isinstance(x, Tensor)])
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def read(rows: slice) -> Quantized:
        found = []
        for index in range(bisect_right(starts, rows.start) - 1, bisect_left(starts, rows.stop)):
            start, end = starts[index : index + 2]
            own = slice(max(rows.start - start, 0), min(rows.stop, end) - start)
            found.append(parts[index].read(own))
        return found[0] if len(found) == 1 else _combine(found, torch.cat)

    return QuantizedMatrix((starts[-1], parts[0].shape[1]), read, parts[0].order)


def take_rows(matrix: Matrix, wanted: Tensor) -> Matrix:
    """It reads all that lies between the rows of a piece, so they should not be far apart."""
    if isinstance(matrix, Tensor):
        return matrix[_span(wanted)] if _is_run(wanted) else matrix[wanted]

    def read(rows: slice) -> Quantized:
        span = _span(wanted[rows])
        found, places = matrix.read(span), wanted[rows] - span.start
        return found if _is_run(places) else _combine([found], lambda each: each[0][places])

    return QuantizedMatrix((len(wanted), matrix.shape[1]), read, matrix.order)


def _span(rows: Tensor) -> slice:
    return slice(int(rows.min()), int(rows.max()) + 1)


def _is_run(rows: Tensor) -> bool:
    return bool((rows.diff() == 1).all())


def _combine(parts: list[Quantized], how: Callable[[list[Tensor]], Tensor]) -> Quantized:
    """Does the same to their codes, their scales and their offsets."""

    def levels(each: list[Levels]) -> Levels:
        coarse = [x.coarse for x in each if x.coarse is not None]
        return Levels(how([x.fine for x in each]), how(coarse) if coarse else None)

    offsets = [part.offsets for part in parts if part.offsets]
    return replace(
        parts[0],
        codes=how([part.codes for part in parts]),
        scales=levels([part.scales for part in parts]),
        offsets=levels(offsets) if offsets else None,
    )
