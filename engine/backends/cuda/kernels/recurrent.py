"""Layers that keep a fixed-size state for each sequence, in place, over a ragged batch.

`spans` is int32 [chunks, 4]: a chunk's first row and its end, its sequence's index into the
states, and 1 if it continues from that state or 0 if it begins the sequence. Padding has no rows.
"""

import triton
import triton.language as tl
from torch import Tensor

_CHANNELS, _ROWS = 128, 16  # that one program convolves at a time
_VALUES = 8  # of a head, that one program keeps the state of


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    spans: Tensor,
    out: Tensor,
    *,
    silu: bool,
) -> None:
    """Each channel over its last inputs. `weight`: [channels, width], with the latest last.

    `states` is [sequences, width - 1, channels]. `out` must not be `x`.
    """
    channels, width = weight.shape
    _convolve[len(spans), triton.cdiv(channels, _CHANNELS)](
        x, x.stride(0), out, out.stride(0), weight, bias, states, spans,
        channels, width, silu, _CHANNELS, max(_ROWS, triton.next_power_of_2(width)),
    )  # fmt: skip


@triton.jit
def _convolve(
    x, x_stride, out, out_stride, weight, bias, states, spans,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    start, end, index, continues = _span(spans, tl.program_id(0))
    if start >= end:
        return
    channels = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    inside, steps = channels < CHANNELS, tl.arange(0, ROWS)[:, None]
    state, x = states + index * ((WIDTH - 1) * CHANNELS) + channels, x + channels
    for first in range(start, end, ROWS):
        rows = first + steps
        live, total = inside & (rows < end), tl.zeros([ROWS, TILE], tl.float32)
        for tap in tl.static_range(WIDTH):
            at = rows - (WIDTH - 1 - tap)
            inputs = _input(x, x_stride, state, at, start, live, continues, WIDTH, CHANNELS)
            total += inputs * tl.load(weight + channels * WIDTH + tap, inside, 0.0).to(tl.float32)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0).to(tl.float32)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + rows * out_stride + channels, total.to(out.dtype.element_ty), live)
    kept, at = inside & (steps < WIDTH - 1), end - (WIDTH - 1) + steps
    latest = _input(x, x_stride, state, at, start, kept, continues, WIDTH, CHANNELS)
    tl.debug_barrier()  # A short chunk keeps some of the old state, which all must read first.
    tl.store(state + steps * CHANNELS, latest.to(states.dtype.element_ty), kept)


@triton.jit
def _input(
    x, x_stride, state, rows, start, live, continues, WIDTH: tl.constexpr, CHANNELS: tl.constexpr
):
    """Rows before the chunk's first come from the state."""
    own = tl.load(x + rows * x_stride, live & (rows >= start), 0.0)
    before = live & (rows < start) & (tl.zeros_like(rows) + continues != 0)
    earlier = tl.load(state + (rows - start + WIDTH - 1) * CHANNELS, before, 0.0)
    return own.to(tl.float32) + earlier.to(tl.float32)


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decays: Tensor,
    rates: Tensor,
    states: Tensor,
    spans: Tensor,
    out: Tensor,
    *,
    delta_rule: bool,
    longest: int | None = None,
) -> None:
    """For each token and head: S = decay * S + rate * v k', and out = S q. That is Mamba-2.

    With `delta_rule` it is the gated delta net: `q` and `k` are normalized, and what is written
    is what the decayed state lacks, v - S k. `states` is fp32 [sequences, heads, values, keys].
    `q` and `k` may have fewer heads than the others, which neighbouring heads then share.
    Chunks of more than `longest` tokens are left out.
    """
    _, heads, values, keys = states.shape
    strided = [each for x in (q, k, v, log_decays, rates, out) for each in (x, x.stride(0))]
    _recur[len(spans), heads, triton.cdiv(values, _VALUES)](
        *strided, states, spans, longest, heads * keys // k.shape[1], keys, values, delta_rule,
        triton.next_power_of_2(keys), _VALUES, num_warps=1,
    )  # fmt: skip


@triton.jit
def _recur(
    q, q_stride, k, k_stride, v, v_stride, log_decays, decay_stride, rates, rate_stride,
    out, out_stride, states, spans, longest, SHARED_BY: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, DELTA_RULE: tl.constexpr, KEY_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Some values of one head, whose state stays in registers through the chunk."""
    start, end, index, continues = _span(spans, tl.program_id(0))
    if start >= end:
        return
    if longest is not None:  # noqa: SIM102 (Only this one is decided when it compiles.)
        if end - start > longest:
            return
    head, key_dims = tl.program_id(1), tl.arange(0, KEY_TILE)
    value_dims = tl.program_id(2) * TILE + tl.arange(0, TILE)
    keyed, valued = key_dims < KEYS, value_dims < VALUES
    held = states + ((index * tl.num_programs(1) + head) * VALUES + value_dims[:, None]) * KEYS
    held, inside = held + key_dims[None, :], valued[:, None] & keyed[None, :]
    state = tl.zeros([TILE, KEY_TILE], tl.float32)
    if continues != 0:
        state = tl.load(held, inside, 0.0)
    key_columns, value_columns = head // SHARED_BY * KEYS + key_dims, head * VALUES + value_dims
    for row in tl.range(start, end, num_stages=3):
        query = tl.load(q + row * q_stride + key_columns, keyed, 0.0).to(tl.float32)
        key = tl.load(k + row * k_stride + key_columns, keyed, 0.0).to(tl.float32)
        value = tl.load(v + row * v_stride + value_columns, valued, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decays + row * decay_stride + head).to(tl.float32))
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEYS)
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            value -= tl.sum(state * key[None, :], 1)
        value *= tl.load(rates + row * rate_stride + head).to(tl.float32)
        state += value[:, None] * key[None, :]
        result = tl.sum(state * query[None, :], 1).to(out.dtype.element_ty)
        tl.store(out + row * out_stride + value_columns, result, valued)
    tl.store(held, state, inside)


@triton.jit
def _span(spans, chunk):
    own = spans + 4 * chunk
    start, end = tl.load(own).to(tl.int64), tl.load(own + 1).to(tl.int64)
    return start, end, tl.load(own + 2).to(tl.int64), tl.load(own + 3)
