"""The norm with its residual, the gated activation, and the rotation with the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from tokenlane.engine.backends.cuda.kernels.launching import early_launch, wait_for_inputs
from tokenlane.engine.backends.operands import LayerCache

GATED_FUNCTIONS = ("silu", "gelu")
_ACTIVATION_COLUMNS = 1024


def rms_norm(
    rows: int, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, addend: Tensor | None = None
) -> None:
    """First adds `addend`, which has no gaps between its rows, to `x` in place."""
    runs, size = x.shape[1] // len(weight), len(weight)
    tile = triton.next_power_of_2(runs), triton.next_power_of_2(size)
    _rms_norm[(rows,)](
        x, addend, weight, out, x.stride(0), out.stride(0), epsilon, runs, size, *tile,
        num_warps=min(max(tile[0] * tile[1] // 512, 1), 16), **early_launch(),
    )  # fmt: skip


@triton.jit
def _rms_norm(
    x, addend, weight, out, x_stride, out_stride, epsilon,
    RUNS: tl.constexpr, SIZE: tl.constexpr, RUNS_TILE: tl.constexpr, SIZE_TILE: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = x.dtype.element_ty
    runs, places = tl.arange(0, RUNS_TILE)[:, None], tl.arange(0, SIZE_TILE)[None, :]
    columns, inside = runs * SIZE + places, (runs < RUNS) & (places < SIZE)
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # Warps can hold copies of an element, and all must read before one writes.
    if addend is not None:
        values += tl.load(addend + row * (RUNS * SIZE) + columns, inside, 0.0).to(tl.float32)
        tl.store(x + row * x_stride + columns, values.to(dtype), inside)
        values = values.to(dtype).to(tl.float32)
    scales = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)
    # Rounded before it is weighted, as in the models' own code.
    normed = (values * scales[:, None]).to(dtype).to(tl.float32)
    weights = tl.load(weight + places, places < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + columns, (normed * weights).to(dtype), inside)


def gated(rows: int, gate: Tensor, up: Tensor, out: Tensor, function: str) -> None:
    width = gate.shape[1]
    _gated[rows, triton.cdiv(width, _ACTIVATION_COLUMNS)](
        gate, up, out, gate.stride(0), up.stride(0), out.stride(0), width, _ACTIVATION_COLUMNS,
        function == "gelu", **early_launch(),
    )  # fmt: skip


@triton.jit
def _gated(
    gate, up, out, gate_stride, up_stride, out_stride, WIDTH: tl.constexpr, TILE: tl.constexpr,
    GELU: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gates = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    steepened = gates * (1.59576912 + 0.0713548163 * gates * gates) if GELU else gates
    product = gates * tl.sigmoid(steepened) * ups
    tl.store(out + row * out_stride + columns, product.to(out.dtype.element_ty), inside)


def rotate_and_store(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: LayerCache,
    slots: Tensor,
    angles: tuple[Tensor, Tensor] | None,
) -> None:
    """With `angles` (cosines, sines), rotates queries in place and keys on the way to the cache."""
    spec = cache.spec
    group = q.shape[1] // (spec.kv_heads * spec.key_size)
    cos, sin = angles or (None, None)
    half = 0 if cos is None else cos.shape[1]
    sizes = (group, spec.key_size, spec.value_size)
    _rotate_and_store[len(slots), spec.kv_heads](
        q, k, v, cos, sin, cache.keys, cache.values, slots,
        *(0 if x is None else x.stride(0) for x in (q, k, v)), half,
        *sizes, *map(triton.next_power_of_2, sizes),
        num_warps=1, **early_launch(),
    )  # fmt: skip


@triton.jit
def _rotate_and_store(
    q, k, v, cos, sin, keys, values, slots, q_stride, k_stride, v_stride, HALF: tl.constexpr,
    GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    if cos is not None:
        cosines, sines = cos + row * HALF, sin + row * HALF
        queries = q + row * q_stride + kv_head * (GROUP * KEY_SIZE)
        _rotate(queries, queries, cosines, sines, GROUP, KEY_SIZE, HALF, GROUP_TILE, KEY_TILE // 2)
    if k is not None:
        place = slot * tl.num_programs(1) + kv_head
        value = v + row * v_stride + kv_head * VALUE_SIZE
        _copy(value, values + place * VALUE_SIZE, VALUE_SIZE, VALUE_TILE)
        key, stored_key = k + row * k_stride + kv_head * KEY_SIZE, keys + place * KEY_SIZE
        if cos is not None:
            _rotate(key, stored_key, cosines, sines, 1, KEY_SIZE, HALF, 1, KEY_TILE // 2)
        if 2 * HALF < KEY_SIZE:
            _copy(key + 2 * HALF, stored_key + 2 * HALF, KEY_SIZE - 2 * HALF, KEY_TILE)


@triton.jit
def _copy(source, target, SIZE: tl.constexpr, TILE: tl.constexpr):
    places = tl.arange(0, TILE)
    tl.store(target + places, tl.load(source + places, places < SIZE), places < SIZE)


@triton.jit
def _rotate(
    source, target, cosines, sines, HEADS: tl.constexpr, SIZE: tl.constexpr,
    HALF: tl.constexpr, HEADS_TILE: tl.constexpr, HALF_TILE: tl.constexpr,
):  # fmt: skip
    heads, places = tl.arange(0, HEADS_TILE)[:, None], tl.arange(0, HALF_TILE)[None, :]
    columns, inside = heads * SIZE + places, (heads < HEADS) & (places < HALF)
    cos = tl.load(cosines + places, places < HALF, 0.0).to(tl.float32)
    sin = tl.load(sines + places, places < HALF, 0.0).to(tl.float32)
    x = tl.load(source + columns, inside, 0.0).to(tl.float32)
    y = tl.load(source + columns + HALF, inside, 0.0).to(tl.float32)
    tl.store(target + columns, (x * cos - y * sin).to(target.dtype.element_ty), inside)
    tl.store(target + columns + HALF, (y * cos + x * sin).to(target.dtype.element_ty), inside)
