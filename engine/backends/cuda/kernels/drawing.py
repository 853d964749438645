"""Drawing a token from one row of logits, with top_k and top_p but no sorting."""

import triton
import triton.language as tl

# Weights are in [0, 1], where floats are in the order of their bits.
_LEAST_BITS, _ONE_BITS = tl.constexpr(7 << 23), tl.constexpr(127 << 23)
_LEAST_EXPONENT = tl.constexpr(-78.0)  # whose weight is still above the least


@triton.jit
def draw_from(
    logits, sums, peak, temperature, top_k, top_p, min_p, share,
    SPANS: tl.constexpr, SPANS_TILE: tl.constexpr, AT_ONCE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """The first token at which the weights that the filters keep reach `share` of their total.

    Overwrites `logits` [spans, span] with the weights, and `sums` [spans] too.
    """
    tile = logits + tl.arange(0, AT_ONCE)[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    masses = tl.zeros([SPAN], tl.float32)
    for first in range(0, SPANS, AT_ONCE):
        exponents = (tl.load(tile + first * SPAN) - peak) / temperature
        weights = tl.where(exponents > _LEAST_EXPONENT, tl.exp(exponents), 0.0)
        tl.debug_barrier()  # Warps can hold copies of an element, and all must read it first.
        tl.store(tile + first * SPAN, weights)
        masses += tl.sum(weights, 0)
    tl.debug_barrier()
    floor, mass = tl.zeros_like(min_p), tl.sum(masses, 0)
    if top_k > 0:
        floor = _floor_for(tile, top_k, True, SPANS)
        mass = tl.sum(_span_sums(tile, sums, floor, SPANS, SPANS_TILE), 0)
    if top_p < 1:
        floor = tl.maximum(floor, _floor_for(tile, top_p * mass, False, SPANS))
    floor = tl.maximum(floor, min_p)
    totals = _span_sums(tile, sums, floor, SPANS, SPANS_TILE).to(tl.float64)
    span, left = _reach(totals, share * tl.sum(totals, 0))
    within = tl.load(logits + span * SPAN + tl.arange(0, SPAN))
    place, _ = _reach(tl.where(within >= floor, within, 0.0).to(tl.float64), left)
    return span * SPAN + place


@triton.jit
def _floor_for(tile, goal, COUNTED: tl.constexpr, SPANS: tl.constexpr):
    """The highest floor above which the weights' sum, or with `COUNTED` their number, is `goal`.

    Each pass over the row keeps a quarter of the range of bits, and trims it to weights that exist.
    """
    low, high = tl.full([], _LEAST_BITS, tl.int32), tl.full([], _ONE_BITS, tl.int32)
    while low < high:
        quarter = (high - low + 3) // 4
        a = low + quarter
        b, c = tl.minimum(a + quarter, high), tl.minimum(a + 2 * quarter, high)
        above_a = tl.zeros([tile.shape[1]], tl.float32)
        above_b, above_c = above_a, above_a
        least = tl.full([tile.shape[1]], _ONE_BITS, tl.int32)
        most = tl.zeros_like(least)
        for first in range(0, SPANS, tile.shape[0]):
            amounts = tl.load(tile + first * tile.shape[1])
            bits = amounts.to(tl.int32, bitcast=True)
            if COUNTED:
                amounts = tl.full(tile.shape, 1.0, tl.float32)
            above_a += tl.sum(tl.where(bits >= a, amounts, 0.0), 0)
            above_b += tl.sum(tl.where(bits >= b, amounts, 0.0), 0)
            above_c += tl.sum(tl.where(bits >= c, amounts, 0.0), 0)
            least = tl.minimum(least, tl.min(tl.where(bits >= low, bits, _ONE_BITS), 0))
            most = tl.maximum(most, tl.max(tl.where(bits <= high, bits, 0), 0))
        at_a, at_b = tl.sum(above_a, 0) >= goal, tl.sum(above_b, 0) >= goal
        at_c = tl.sum(above_c, 0) >= goal
        low = tl.where(at_c, c, tl.where(at_b, b, tl.where(at_a, a, low)))
        high = tl.where(at_c, high, tl.where(at_b, c, tl.where(at_a, b, a)) - 1)
        low, high = tl.maximum(low, tl.min(least, 0)), tl.minimum(high, tl.max(most, 0))
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _span_sums(tile, sums, floor, SPANS: tl.constexpr, SPANS_TILE: tl.constexpr):
    tl.debug_barrier()
    for first in range(0, SPANS, tile.shape[0]):
        weights = tl.load(tile + first * tile.shape[1])
        kept = tl.where(weights >= floor, weights, 0.0)
        tl.store(sums + first + tl.arange(0, tile.shape[0]), tl.sum(kept, 1))
    tl.debug_barrier()
    spans = tl.arange(0, SPANS_TILE)
    return tl.load(sums + spans, spans < SPANS, 0.0)


@triton.jit
def _reach(amounts, goal):
    """Where their running sum reaches `goal`, and how much of it is left before that place.

    If rounding leaves something over, the last place with an amount gets it.
    """
    places = tl.arange(0, amounts.shape[0])
    last = tl.max(tl.where(amounts > 0, places, 0), 0)
    place = tl.min(tl.where((tl.cumsum(amounts, 0) >= goal) & (amounts > 0), places, last), 0)
    return place, goal - tl.sum(tl.where(places < place, amounts, 0.0), 0)
