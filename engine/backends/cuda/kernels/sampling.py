"""Sampling, as `sampling/sampler.py` defines it: adjust the logits, draw, verify the drafts."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlane.engine.backends.cuda.kernels.drawing import draw_from
from tokenlane.engine.sampling import sampler

# The columns of a plan, which has a line for each row of logits to sample.
PLAN_WIDTH = tl.constexpr(7)
_ROW, _INDEX, _DEPTH, _DRAFT, _MASK, _EARLY, _SHARE = map(tl.constexpr, range(7))
# The columns of a sequence's settings. `_MARKED`: it has marks and biases.
SETTINGS_WIDTH = tl.constexpr(8)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION, _PRESENCE, _FREQUENCY, _MARKED = map(
    tl.constexpr, range(8)
)
# A token's mark is the sum of these. `BARRED`: it would end the grammar, but not the request.
IN_PROMPT, STOPS, BARRED, GENERATED = map(tl.constexpr, (1, 2, 4, 8))

_LAST_RESORT = tl.constexpr(sampler.LAST_RESORT)
_SPAN, _SPANS_AT_ONCE = 2048, 8


@dataclass(frozen=True, slots=True)
class SamplingState:
    """What stays on the device. The first four have a row for each running sequence."""

    settings: Tensor  # fp32
    marks: Tensor  # int32 [sequences, vocabulary]
    biases: Tensor  # fp32 [sequences, vocabulary]
    results: Tensor  # those of the `Stager`
    weights: Tensor  # fp32 [rows, spans, span]: the adjusted logits, and then their weights
    peaks: Tensor  # fp32 [rows, spans]
    peak_ids: Tensor  # int32 [rows, spans]
    drawn: Tensor  # int32 [rows], with -1 where no token is possible

    @classmethod
    def allocate(cls, results: Tensor, rows: int, vocabulary: int) -> "SamplingState":
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return results.new_zeros(shape, dtype=dtype)

        sequences, span = len(results), min(triton.next_power_of_2(vocabulary), _SPAN)
        spans = triton.cdiv(vocabulary, span)
        spans += -spans % min(triton.next_power_of_2(spans), _SPANS_AT_ONCE)
        return cls(
            zeros(torch.float32, sequences, SETTINGS_WIDTH.value),
            zeros(torch.int32, sequences, vocabulary),
            zeros(torch.float32, sequences, vocabulary),
            results,
            zeros(torch.float32, rows, spans, span),
            zeros(torch.float32, rows, spans),
            zeros(torch.int32, rows, spans),
            zeros(torch.int32, rows),
        )


def sample(logits: Tensor, plan: Tensor, masks: Tensor, words: int, state: SamplingState) -> None:
    """`logits` have no gaps, `plan` is fp64, and a row of `masks` has so many int32 `words`."""
    rows, vocabulary = plan.shape[0] // PLAN_WIDTH.value, logits.shape[1]
    _, spans, span = state.weights.shape
    shared = (plan, state.settings, state.weights, state.peaks, state.peak_ids)
    _adjust[rows, spans](
        *shared, logits, state.marks, state.biases, masks, vocabulary, words, span, num_warps=4
    )
    _draw[(rows,)](
        *shared, state.drawn, spans, 1 << (spans - 1).bit_length(), min(spans, _SPANS_AT_ONCE),
        span, num_warps=max(span // 128, 1),
    )  # fmt: skip
    _verify[(rows,)](
        plan, state.settings, state.drawn, state.marks, state.results, vocabulary, num_warps=1
    )


@triton.jit
def _integer(line, column):
    return tl.load(line + column).to(tl.int32)


@triton.jit
def _adjust(
    plan, settings, weights, peaks, peak_ids, logits, marks, biases, masks,
    VOCABULARY: tl.constexpr, WORDS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """One span of one row: the penalties, the bias and the grammar's mask, and then its peak."""
    row, span = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line = plan + row * PLAN_WIDTH
    index, mask_row = _integer(line, _INDEX).to(tl.int64), _integer(line, _MASK).to(tl.int64)
    own = settings + index * SETTINGS_WIDTH
    ids = span * SPAN + tl.arange(0, SPAN)
    allowed = ids < VOCABULARY
    source = logits + _integer(line, _ROW).to(tl.int64) * VOCABULARY
    values = tl.load(source + ids, allowed, 0.0).to(tl.float32)
    not_a_number = tl.max((values != values).to(tl.int32), 0)
    if tl.load(own + _MARKED) != 0:
        mark = tl.load(marks + index * VOCABULARY + ids, allowed, 0)
        for back in range(1, _integer(line, _DEPTH) + 1):  # As if the draft were right.
            mark += tl.where(ids == _integer(line - back * PLAN_WIDTH, _DRAFT), GENERATED, 0)
        times, repetition = mark // GENERATED, tl.load(own + _REPETITION)
        repeated = tl.where(values > 0, values / repetition, values * repetition)
        seen = (times > 0) | ((mark & IN_PROMPT) != 0)
        values = tl.where(seen, tl.minimum(tl.maximum(repeated, -1e30), 1e30), values)
        penalties = times * tl.load(own + _FREQUENCY) + tl.load(own + _PRESENCE)
        values -= tl.where(times > 0, penalties, 0.0)
        values += tl.load(biases + index * VOCABULARY + ids, allowed, 0.0)
        unwanted = (mark & (BARRED + STOPS * _integer(line, _EARLY))) != 0
        values -= tl.where(unwanted, tl.where(mask_row < 0, float("inf"), _LAST_RESORT), 0.0)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * WORDS + ids // 32, allowed, 0)
        allowed = ((words >> (ids % 32)) & 1) != 0
    values = tl.where(allowed, values, float("-inf"))
    place = row * tl.num_programs(1) + span
    if tl.load(own + _TEMPERATURE) > 0:
        tl.store(weights + place * SPAN + tl.arange(0, SPAN), values)
    peak = tl.max(values, 0)
    tl.store(peak_ids + place, tl.min(tl.where(values == peak, ids, VOCABULARY), 0))
    tl.store(peaks + place, tl.where(not_a_number != 0, float("inf"), peak))


@triton.jit
def _draw(
    plan, settings, weights, peaks, peak_ids, drawn,
    SPANS: tl.constexpr, SPANS_TILE: tl.constexpr, AT_ONCE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    line = plan + row * PLAN_WIDTH
    own = settings + _integer(line, _INDEX) * SETTINGS_WIDTH
    spans = tl.arange(0, SPANS_TILE)
    span_peaks = tl.load(peaks + row * SPANS + spans, spans < SPANS, float("-inf"))
    best_ids = tl.load(peak_ids + row * SPANS + spans, spans < SPANS, SPANS * SPAN)
    peak, temperature = tl.max(span_peaks, 0), tl.load(own + _TEMPERATURE)
    token = tl.min(tl.where(span_peaks == peak, best_ids, SPANS * SPAN), 0)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        token = draw_from(
            weights + row * (SPANS * SPAN), peaks + row * SPANS, peak, temperature,
            tl.load(own + _TOP_K), tl.load(own + _TOP_P), tl.load(own + _MIN_P),
            tl.load(line + _SHARE), SPANS, SPANS_TILE, AT_ONCE, SPAN,
        )  # fmt: skip
    tl.store(drawn + row, token)


@triton.jit
def _verify(plan, settings, drawn, marks, results, VOCABULARY: tl.constexpr):
    """A row counts if the draft tokens before it were drawn. The last that counts is the result."""
    row = tl.program_id(0)
    line = plan + row * PLAN_WIDTH
    index, depth, wrong = _integer(line, _INDEX).to(tl.int64), _integer(line, _DEPTH), 0
    for back in range(1, depth + 1):
        drafted = _integer(line - back * PLAN_WIDTH, _DRAFT)
        wrong += (tl.load(drawn + row - back) != drafted).to(tl.int32)
    if wrong == 0:
        token = tl.load(drawn + row)
        if (token >= 0) & (tl.load(settings + index * SETTINGS_WIDTH + _MARKED) != 0):
            tl.atomic_add(marks + index * VOCABULARY + token, GENERATED)
        if (token < 0) | (token != _integer(line, _DRAFT)):
            tl.store(results + 2 * index, tl.maximum(token, 0))  # The next step will embed it.
            tl.store(results + 2 * index + 1, depth)
