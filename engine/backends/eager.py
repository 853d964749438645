"""The operations in plain torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.backends.eager_attention import attend
from tokenlane.engine.backends.operands import (
    Activation,
    Adapters,
    Convolution,
    ExpertWeights,
    Function,
    LayerCache,
    Recurrence,
    Routing,
    Weights,
)
from tokenlane.engine.backends.scaling import dequantize
from tokenlane.engine.scheduling.batch import Batch, PackedBatch

_SCRATCH_ELEMENTS = 1 << 22  # of widened weights
_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
}


class Eager:
    """Does each operation at once."""

    def __init__(self, rows: int, batch: Batch | None) -> None:
        self._rows = rows
        self._batch = batch

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None:
        x, out = x[: self._rows], out[: self._rows]
        if weights.order is not None:
            x = x[:, weights.order]
        outputs, ready = len(weights.data), weights.data.dtype == x.dtype
        stride = outputs if ready else max(_SCRATCH_ELEMENTS // x.shape[1], 1)
        for start in range(0, outputs, stride):
            part = slice(start, start + stride)
            bias = None if weights.bias is None else weights.bias[part]
            product = functional.linear(x, rows_of(weights, part).to(x.dtype), bias)
            if add:
                out[:, part] += product
            else:
                out[:, part] = product

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        runs = x[: self._rows].unflatten(1, (-1, len(weight))).float()
        normed = functional.rms_norm(runs, (len(weight),), eps=epsilon).to(x.dtype)
        out[: self._rows] = (normed * weight).flatten(1)

    def rotate(self, heads: Tensor, head_size: int, cos: Tensor, sin: Tensor) -> None:
        turning = heads[: self._rows].unflatten(1, (-1, head_size))[..., : 2 * cos.shape[1]]
        x, y = turning.chunk(2, dim=2)
        cos, sin = cos[: self._rows, None], sin[: self._rows, None]
        turning.copy_(torch.cat((x * cos - y * sin, y * cos + x * sin), dim=2))

    def activate(self, x: Tensor, how: Activation, factor: Tensor | None, out: Tensor) -> None:
        rows = slice(self._rows)
        out[rows] = activated(how, x[rows], None if factor is None else factor[rows])

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        out[: self._rows].add_(x[: self._rows], alpha=scale)

    def attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, cache: LayerCache, out: Tensor
    ) -> None:
        assert isinstance(self._batch, PackedBatch)
        slots = self._batch.paging(cache.spec.window).slots
        for stored, new in ((cache.keys, k), (cache.values, v)):
            if new is not None:
                stored.flatten(0, 1).flatten(1)[slots] = new[: self._rows]
        attend(q, cache, self._batch, out)

    def mix_experts(
        self, x: Tensor, logits: Tensor, experts: ExpertWeights, out: Tensor, *, add: bool
    ) -> None:
        choices, shares = route(logits[: self._rows], experts.routing)
        total = torch.zeros_like(out[: self._rows], dtype=torch.float32)
        for expert in choices.unique().tolist():
            rows, ranks = torch.where(choices == expert)
            widened = [_through(x[rows], weights, expert) for weights in experts.inputs]
            result = _through(activated(experts.activation, *widened), experts.output, expert)
            total[rows] += result * shares[rows, ranks, None]
        out[: self._rows] = out[: self._rows] + total if add else total

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None:
        weight, bias = convolution.weight, convolution.bias
        for rows, state in states_of(self._batch, convolution.states):
            inputs = torch.cat((state, x[rows]))
            sums = (inputs.unfold(0, len(weight), 1) * weight.T).sum(2)
            sums = sums if bias is None else sums + bias
            out[rows] = functional.silu(sums) if convolution.silu else sums
            state.copy_(inputs[len(sums) :])

    def recur(
        self,
        qkv: Sequence[Tensor],
        steps: Tensor,
        rates: Tensor | None,
        how: Recurrence,
        out: Tensor,
    ) -> None:
        count, heads = self._rows, steps.shape[1]
        q, k = (x[:count].float().unflatten(1, (-1, how.key_size)) for x in qkv[:2])
        if rates is not None:
            q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            q = q * how.key_size**-0.5
        q, k = (x.repeat_interleave(heads // x.shape[1], 1)[..., None] for x in (q, k))
        v = qkv[2][:count].float().unflatten(1, (heads, -1, 1))
        log_decays, strengths = (x[..., None, None] for x in gates(count, steps, rates, how))
        results = torch.zeros_like(v) if how.skip is None else v * how.skip[:, None, None]
        for rows, state in states_of(self._batch, how.states):
            for row in range(rows.start, rows.stop):
                state *= log_decays[row].exp()
                written = v[row] if rates is None else v[row] - state @ k[row]
                state.baddbmm_(written * strengths[row], k[row].mT)
                results[row] += state @ q[row]
        out[:count] = results.flatten(1)

    def adapt(self, x: Tensor, adapters: Adapters, chosen: Tensor, outs: Sequence[Tensor]) -> None:
        for adapter in set(chosen[: self._rows].tolist()) - {-1}:
            (rows,) = torch.where(chosen[: self._rows] == adapter)
            for each, out in zip(adapters, outs, strict=True):
                if matrices := each[adapter]:
                    out[rows] += x[rows] @ matrices.shrink.T @ matrices.expand.T


def states_of(
    batch: Batch | None, states: Tensor, longer_than: int = 0
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows, and the state that it begins with."""
    assert batch is not None
    row = 0
    for chunk in batch.chunks:
        rows = slice(row, row := row + chunk.end - chunk.start)
        if chunk.end - chunk.start > longer_than:
            yield rows, states[chunk.state] if chunk.start else states[chunk.state].zero_()


def activated(how: Activation, x: Tensor, factor: Tensor | None = None) -> Tensor:
    if how.function == "clamped_silu":
        assert factor is not None
        x = x.clamp(max=how.limit)
        return x * torch.sigmoid(x * how.steepness) * (factor.clamp(-how.limit, how.limit) + 1)
    x = _FUNCTIONS[how.function](x)
    return x if factor is None else x * factor


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The experts and their shares, [rows, chosen]."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
    ranks = logits if routing.bias is None else scores + routing.bias
    choices = ranks.topk(routing.chosen).indices
    shares = scores.gather(1, choices)
    if routing.normalize:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return choices, shares * routing.scales[choices]


def gates(rows: int, steps: Tensor, rates: Tensor | None, how: Recurrence) -> tuple[Tensor, Tensor]:
    """The logarithms of the decays, and the rates."""
    steps = functional.softplus(steps[:rows] + how.step_bias).clamp(*how.step_limits)
    return steps * how.decays, steps if rates is None else rates[:rows].float().sigmoid()


def _through(x: Tensor, experts: Weights, expert: int) -> Tensor:
    outputs = experts.data.shape[1]
    own = slice(expert * outputs, (expert + 1) * outputs)
    weight = rows_of(replace(experts, data=experts.data.flatten(0, 1)), own).to(x.dtype)
    bias = None if experts.bias is None else experts.bias[own]
    return functional.linear(x if experts.order is None else x[:, experts.order], weight, bias)


def rows_of(weights: Weights, rows: slice | Tensor) -> Tensor:
    stored, scaling = weights.data[rows], weights.scaling
    return dequantize(stored, scaling.of_rows(rows)) if scaling else stored
