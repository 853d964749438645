"""Completes a step's batch with what only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

from tokenlane.engine.scheduling import blocks

_BLOCK_TOKENS = tl.constexpr(blocks.BLOCK_TOKENS)
_TILE = tl.constexpr(512)


def prepare_batch(
    sent: Tensor, tables: Tensor, results: Tensor, arrays: Tensor, *counts: int
) -> None:
    """`sent` and `arrays` are as in `Stager`.

    `counts`: of the tables before the windows' own, if they have any, of the new blocks, and then a
    `Shape`.
    """
    _prepare_batch[(1,)](sent, tables, results, arrays, tables.shape[1], arrays.shape[1], *counts)


@triton.jit(do_not_specialize=["second", "new_blocks", "rows", "short_rows", "tiles", "logit_rows"])
def _prepare_batch(
    sent,
    tables,
    results,
    arrays,
    width,
    capacity,
    second,
    new_blocks,
    rows,
    short_rows,
    tiles,
    logit_rows,
):
    """A single program, so that a barrier can order the tables' writes before their reads."""
    for first in range(0, new_blocks, _TILE):
        at = first + tl.arange(0, _TILE)
        live = at < new_blocks
        tl.store(tables + tl.load(sent + at, live, 0), tl.load(sent + new_blocks + at, live), live)
    tl.debug_barrier()
    columns = sent + 2 * new_blocks
    for first in range(0, rows, _TILE):
        at = first + tl.arange(0, _TILE)
        live = at < rows
        owners = tl.load(columns + 3 * rows + at, live, -1)
        real = owners >= 0
        indexes = tl.where(real, owners >> 1, 0)
        accepted = tl.load(results + 2 * indexes + 1, real & ((owners & 1) == 1), 0)
        ids = tl.load(columns + at, live, 0)
        ids = tl.where(ids < 0, tl.load(results + 2 * indexes), ids)
        positions = tl.load(columns + rows + at, live, 0) + accepted
        reaches = tl.load(columns + 2 * rows + at, live, 0) + accepted
        slots = tl.where(real, _slots(tables + indexes * width, positions), -1)
        window_slots = tl.where(real, _slots(tables + (second + indexes) * width, positions), -1)
        tl.store(arrays + at, ids, live)
        tl.store(arrays + capacity + at, positions, live)
        tl.store(arrays + 2 * capacity + at, reaches, live)
        tl.store(arrays + 3 * capacity + at, slots, live)
        tl.store(arrays + 4 * capacity + at, indexes * width, live)
        tl.store(arrays + 8 * capacity + at, window_slots, live)
    lists = columns + 4 * rows
    _copy(lists, arrays + 5 * capacity, logit_rows)
    _copy(lists + logit_rows, arrays + 6 * capacity, short_rows)
    _copy(lists + logit_rows + short_rows, arrays + 7 * capacity, 2 * tiles)


@triton.jit
def _slots(table, positions):
    blocks = tl.load(table + positions // _BLOCK_TOKENS).to(tl.int64)
    return blocks * _BLOCK_TOKENS + positions % _BLOCK_TOKENS


@triton.jit
def _copy(source, target, count):
    for first in range(0, count, _TILE):
        at = first + tl.arange(0, _TILE)
        tl.store(target + at, tl.load(source + at, at < count), at < count)
