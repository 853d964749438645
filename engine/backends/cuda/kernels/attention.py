"""Ragged paged attention: tiles of queries for prefill, and split contexts for decoding."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlane.engine.backends.cuda.kernels.launching import early_launch, wait_for_inputs
from tokenlane.engine.backends.cuda.kernels.softmax import (
    NO_PEAK,
    attend_to_span,
    normalizer,
    window_start,
)
from tokenlane.engine.backends.cuda.staging import TILE_ROWS, StagedBatch
from tokenlane.engine.backends.operands import LayerCache

_LEAST_TILE = 16  # of a matrix product
# Decoding cuts each context into parts, until there are enough programs to fill a large device.
# Even a full batch is cut a little, so that one long context does not hold up the rest.
_PROGRAMS, _FEWEST_SPLITS, _MOST_SPLITS = 1024, 4, 32


class _Tiling(NamedTuple):
    keys: int  # at a time
    warps: int
    stages: int


def attend(q: Tensor, cache: LayerCache, out: Tensor, batch: StagedBatch) -> None:
    """The step's keys and values must be in the cache."""
    spec = cache.spec
    heads = q.shape[1] // spec.key_size
    group = heads // spec.kv_heads
    key_tile, value_tile = _tile(spec.key_size), _tile(spec.value_size)
    head_bytes = max(key_tile, value_tile) * q.element_size()
    scale, soft_cap = float(spec.scale), float(spec.soft_cap) if spec.soft_cap else None
    shared = (
        q, cache.keys, cache.values, batch.positions,
        batch.positions if spec.causal else batch.reaches, batch.paging(spec.window).tables,
        batch.table_offsets, q.stride(0), scale, spec.window or None, soft_cap,
        spec.kv_heads, group, spec.key_size, spec.value_size, key_tile, value_tile,
    )  # fmt: skip
    if tiles := len(batch.tiles):
        rows, tiling = _prefill_tiling(head_bytes, q.element_size())
        _prefill[heads * tiles, TILE_ROWS // rows](
            *shared, tiling.keys, batch.tiles, spec.sinks, out, out.stride(0), rows,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    if rows := len(batch.short_rows):
        splits = min(max(_PROGRAMS // (rows * spec.kv_heads), _FEWEST_SPLITS), _MOST_SPLITS)
        parts = q.new_empty((rows, heads, splits, value_tile), dtype=torch.float32)
        statistics = q.new_empty((rows, heads, splits, 2), dtype=torch.float32)
        tiling = _decode_tiling(head_bytes)
        _decode[rows, spec.kv_heads, splits](
            *shared, tiling.keys, batch.short_rows, parts, statistics, _tile(group),
            num_warps=tiling.warps, num_stages=tiling.stages, **early_launch(),
        )  # fmt: skip
        _join_splits[rows, heads](
            parts, statistics, batch.short_rows, spec.sinks, out, out.stride(0), splits,
            spec.value_size, value_tile, _MOST_SPLITS, num_warps=2, **early_launch(),
        )  # fmt: skip


def _decode_tiling(head_bytes: int) -> _Tiling:
    """Wider heads get smaller tiles, to stay in the 99 KiB of shared memory that all cards have."""
    stages = 3 if head_bytes <= 512 else 2 if head_bytes <= 1024 else 1
    return _Tiling(max(min(16384 // head_bytes, 64), _LEAST_TILE), 4, stages)


def _prefill_tiling(head_bytes: int, element_size: int) -> tuple[int, _Tiling]:
    """After the rows of a program."""
    tiling = _decode_tiling(head_bytes)
    rows = min(2 * tiling.keys, TILE_ROWS) if element_size == 2 else _LEAST_TILE
    return rows, tiling._replace(warps=8 if rows == TILE_ROWS else 4)


def _tile(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _LEAST_TILE)


@triton.jit(do_not_specialize=["window"])
def _prefill(
    q, keys, values, positions, reaches, tables, table_offsets, q_stride, scale, window, soft_cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, KEYS: tl.constexpr,
    tiles, sinks, out, out_stride, ROWS: tl.constexpr,
):  # fmt: skip
    """One head of `ROWS` tokens. Heads that share keys run side by side, and meet in the L2."""
    tile, head = tl.program_id(0) // (KV_HEADS * GROUP), tl.program_id(0) % (KV_HEADS * GROUP)
    first_row = tl.load(tiles + 2 * tile) + tl.program_id(1) * ROWS
    end_row = tl.load(tiles + 2 * tile + 1)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, ROWS)
    live = rows < end_row
    key_dims, value_dims = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    queries = tl.load(
        q + rows[:, None] * q_stride + head * KEY_SIZE + key_dims,
        live[:, None] & (key_dims < KEY_SIZE),
        0.0,
    )
    first_position = tl.load(positions + first_row).to(tl.int32)
    row_reaches = tl.load(reaches + rows, live, -1).to(tl.int32)
    peak, total, weighted = attend_to_span(
        queries, first_position + tl.arange(0, ROWS), row_reaches,
        keys + head // GROUP * KEY_SIZE, values + head // GROUP * VALUE_SIZE,
        tables + tl.load(table_offsets + first_row),
        window_start(first_position, window), first_position + 1, tl.max(row_reaches, 0) + 1,
        scale, window, soft_cap, KV_HEADS, KEY_SIZE, VALUE_SIZE, VALUE_TILE, KEYS,
    )  # fmt: skip
    tl.store(
        out + rows[:, None] * out_stride + head * VALUE_SIZE + value_dims,
        (weighted / normalizer(peak, total, sinks, head)[:, None]).to(out.dtype.element_ty),
        live[:, None] & (value_dims < VALUE_SIZE),
    )


@triton.jit(do_not_specialize=["window"])
def _decode(
    q, keys, values, positions, reaches, tables, table_offsets, q_stride, scale, window, soft_cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, KEYS: tl.constexpr,
    short_rows, parts, statistics, GROUP_TILE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One token's heads that share keys, over one part of its context, which may be empty."""
    wait_for_inputs(EARLY)
    index, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    row = tl.load(short_rows + index)
    if row < 0:
        return
    position, reach = tl.load(positions + row).to(tl.int32), tl.load(reaches + row).to(tl.int32)
    first = window_start(position, window)
    share = tl.cdiv(reach + 1 - first, splits * KEYS) * KEYS
    start = first + split * share
    end = tl.minimum(start + share, reach + 1)

    members = tl.arange(0, GROUP_TILE)
    heads, live = kv_head * GROUP + members, members < GROUP
    places = (index * (KV_HEADS * GROUP) + heads) * splits + split
    if start >= end:
        tl.store(statistics + 2 * places, NO_PEAK, live)
        tl.store(statistics + 2 * places + 1, 0.0, live)
        return
    key_dims = tl.arange(0, KEY_TILE)[None, :]
    queries = tl.load(
        q + row * q_stride + heads[:, None] * KEY_SIZE + key_dims,
        live[:, None] & (key_dims < KEY_SIZE),
        0.0,
    )
    each = tl.zeros([GROUP_TILE], tl.int32)
    peak, total, weighted = attend_to_span(
        queries, each + position, each + reach,
        keys + kv_head * KEY_SIZE, values + kv_head * VALUE_SIZE,
        tables + tl.load(table_offsets + row), start, None, end,
        scale, window, soft_cap, KV_HEADS, KEY_SIZE, VALUE_SIZE, VALUE_TILE, KEYS,
    )  # fmt: skip
    tl.store(statistics + 2 * places, peak, live)
    tl.store(statistics + 2 * places + 1, total, live)
    value_dims = tl.arange(0, VALUE_TILE)[None, :]
    tl.store(parts + places[:, None] * VALUE_TILE + value_dims, weighted, live[:, None])


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts, statistics, short_rows, sinks, out, out_stride, splits,
    VALUE_SIZE: tl.constexpr, VALUE_TILE: tl.constexpr, SPLITS_TILE: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(short_rows + index)
    if row < 0:
        return
    numbers, dims = tl.arange(0, SPLITS_TILE), tl.arange(0, VALUE_TILE)
    places = (index * tl.num_programs(1) + head) * splits + numbers
    peaks = tl.load(statistics + 2 * places, numbers < splits, NO_PEAK)
    totals = tl.load(statistics + 2 * places + 1, numbers < splits, 0.0)
    # An empty part has written no values.
    weighted = tl.load(
        parts + places[:, None] * VALUE_TILE + dims[None, :], (totals != 0)[:, None], 0.0
    )
    peak = tl.max(peaks, 0)
    decays = tl.exp2(peaks - peak)
    total = normalizer(peak, tl.sum(totals * decays, 0), sinks, head)
    tl.store(
        out + row * out_stride + head * VALUE_SIZE + dims,
        (tl.sum(weighted * decays[:, None], 0) / total).to(out.dtype.element_ty),
        dims < VALUE_SIZE,
    )
