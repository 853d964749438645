"""The loop over a sequence's cached keys, which both kinds of attention share."""

import triton
import triton.language as tl

from tokenlane.engine.scheduling import blocks

_BLOCK_TOKENS = tl.constexpr(blocks.BLOCK_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# The peak of no scores. Not minus infinity, which subtracted from itself is not a number.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def attend_to_span(
    queries, positions, reaches, keys, values, table, start, seen_by_all, end,
    scale, window, soft_cap, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_TILE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Of `queries` [rows, key tile] over the positions [start, end), `KEYS` of them at a time.

    `keys` and `values` point at one head of the cache's first slot. Positions before
    `seen_by_all`, if it is given, need no mask. Returns each row's highest score, in powers of two,
    and relative to it the sum of the weights and the [rows, value tile] weighted values.
    """
    peak = tl.full([queries.shape[0]], NO_PEAK, tl.float32)
    total = tl.zeros([queries.shape[0]], tl.float32)
    weighted = tl.zeros([queries.shape[0], VALUE_TILE], tl.float32)
    if seen_by_all is not None and window is None:
        unmasked_end = start + (seen_by_all - start) // KEYS * KEYS
        for first in range(start, unmasked_end, KEYS):
            peak, total, weighted = _attend_to_keys(
                peak, total, weighted, queries, positions, None, keys, values, table, first, end,
                scale, window, soft_cap, KV_HEADS, KEY_SIZE, VALUE_SIZE, KEYS,
            )  # fmt: skip
        start = unmasked_end
    last_seen = tl.minimum(reaches, end - 1)
    for first in range(start, end, KEYS):
        peak, total, weighted = _attend_to_keys(
            peak, total, weighted, queries, positions, last_seen, keys, values, table, first, end,
            scale, window, soft_cap, KV_HEADS, KEY_SIZE, VALUE_SIZE, KEYS,
        )  # fmt: skip
    return peak, total, weighted


@triton.jit
def _attend_to_keys(
    peak, total, weighted, queries, positions, last_seen, keys, values, table, first, end,
    scale, window, soft_cap,
    KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    key_dims, value_dims = tl.arange(0, queries.shape[1]), tl.arange(0, weighted.shape[1])
    places, written = first + tl.arange(0, KEYS), tl.full([KEYS], 1, tl.int1)
    if last_seen is not None:
        written = places < end  # Later slots may hold NaN, which even a weight of 0 would spread.
    block_ids = tl.load(table + places // _BLOCK_TOKENS, written, 0).to(tl.int64)
    slots = (block_ids * _BLOCK_TOKENS + places % _BLOCK_TOKENS)[:, None]
    key_tile = tl.load(
        keys + slots * (KV_HEADS * KEY_SIZE) + key_dims[None, :],
        written[:, None] & (key_dims < KEY_SIZE)[None, :],
        0.0,
    )
    scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
    if soft_cap is None:
        scores *= scale * _LOG2_E
    else:
        scores = soft_cap * _LOG2_E * (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1)  # tanh
    if last_seen is not None:
        seen = places[None, :] <= last_seen[:, None]
        if window is not None:
            seen &= places[None, :] > (positions - window)[:, None]
        scores = tl.where(seen, scores, float("-inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    value_tile = tl.load(
        values + slots * (KV_HEADS * VALUE_SIZE) + value_dims[None, :],
        written[:, None] & (value_dims < VALUE_SIZE)[None, :],
        0.0,
    )
    weighted = tl.dot(
        weights.to(value_tile.dtype), value_tile, weighted * decay[:, None], input_precision="ieee"
    )
    return new_peak, total * decay + tl.sum(weights, 1), weighted


@triton.jit
def window_start(position, window):
    """The first position that a query sees."""
    start = position * 0
    if window is not None:
        start = tl.maximum(position - window + 1, 0)
    return start


@triton.jit
def normalizer(peak, total, sinks, head):
    """What the weighted values are divided by. A sink takes weight and gives no value."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
    return tl.where(total == 0, 1.0, total)  # Padding sees nothing, and comes out as zeros.
