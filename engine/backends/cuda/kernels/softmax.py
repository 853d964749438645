"""The loop over a sequence's cached keys, which both kinds of attention share."""

import triton
import triton.language as tl

from tokenlane.engine.scheduling import blocks

_BLOCK_TOKENS = tl.constexpr(blocks.BLOCK_TOKENS)
# The peak of no scores. Not minus infinity, which subtracted from itself is not a number.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def attend_to_span(
    queries, positions, reaches, keys, values, table, start, end, scale, window, soft_cap,
    KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Of `queries` [rows, key tile] over the positions [start, end), `KEYS` of them at a time.

    `keys` and `values` point at one head of the cache's first slot. Returns each row's highest
    score, and relative to it the sum of the weights and the [rows, value tile] weighted values.
    """
    key_dims, value_dims = tl.arange(0, queries.shape[1]), tl.arange(0, VALUE_TILE)
    peak = tl.full([queries.shape[0]], NO_PEAK, tl.float32)
    total = tl.zeros([queries.shape[0]], tl.float32)
    weighted = tl.zeros([queries.shape[0], VALUE_TILE], tl.float32)
    last_seen = tl.minimum(reaches, end - 1)
    for first in range(start, end, KEYS):
        places = first + tl.arange(0, KEYS)
        # Slots past the end may hold NaN, which even a weight of zero would spread.
        written = places < end
        block_ids = tl.load(table + places // _BLOCK_TOKENS, written, 0).to(tl.int64)
        slots = (block_ids * _BLOCK_TOKENS + places % _BLOCK_TOKENS)[:, None]
        key_tile = tl.load(
            keys + slots * (KV_HEADS * KEY_SIZE) + key_dims[None, :],
            written[:, None] & (key_dims < KEY_SIZE)[None, :],
            0.0,
        )
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
        if soft_cap is not None:
            scores = soft_cap * (2 * tl.sigmoid(scores * (2 / soft_cap)) - 1)  # tanh
        seen = places[None, :] <= last_seen[:, None]
        if window is not None:
            seen &= places[None, :] > (positions - window)[:, None]
        scores = tl.where(seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value_tile = tl.load(
            values + slots * (KV_HEADS * VALUE_SIZE) + value_dims[None, :],
            written[:, None] & (value_dims < VALUE_SIZE)[None, :],
            0.0,
        )
        weighted = tl.dot(
            weights.to(value_tile.dtype),
            value_tile,
            weighted * decay[:, None],
            input_precision="ieee",
        )
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return peak, total, weighted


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
        total += tl.exp(tl.load(sinks + head) - peak)
    return tl.where(total == 0, 1.0, total)  # Padding sees nothing, and comes out as zeros.
