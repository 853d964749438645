"""The operations as kernel launches. None waits for the device, so all can be in a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tokenlane.engine.backends.cuda.kernels import (
    attention,
    elementwise,
    grouped,
    linear,
    recurrent,
)
from tokenlane.engine.backends.cuda.staging import StagedBatch
from tokenlane.engine.backends.eager import Eager, activated, gates, route, states_of
from tokenlane.engine.backends.operands import (
    Activation,
    Adapters,
    Convolution,
    ExpertWeights,
    LayerCache,
    LowRank,
    Recurrence,
    Weights,
)
from tokenlane.engine.scheduling.batch import Batch


@dataclass(frozen=True, slots=True)
class Linear:
    x: Tensor
    weights: Weights
    out: Tensor
    add: bool

    def __call__(self, rows: int, batch: Batch | None) -> None:
        if self.add:
            self.out[:rows] += linear.linear(self.x[:rows], self.weights)
        else:
            linear.linear(self.x[:rows], self.weights, self.out[:rows])


@dataclass(frozen=True, slots=True)
class Norm:
    x: Tensor
    weight: Tensor
    epsilon: float
    out: Tensor
    residual: Linear | None  # whose product is first added to `x`

    def __call__(self, rows: int, batch: Batch | None) -> None:
        last = self.residual
        addend = linear.linear(last.x[:rows], last.weights) if last else None
        elementwise.rms_norm(rows, self.x, self.weight, self.epsilon, self.out, addend)


@dataclass(frozen=True, slots=True)
class Activate:
    x: Tensor
    how: Activation
    factor: Tensor | None
    out: Tensor

    def __call__(self, rows: int, batch: Batch | None) -> None:
        if self.factor is not None and self.how.function in elementwise.GATED_FUNCTIONS:
            elementwise.gated(rows, self.x, self.factor, self.out, self.how.function)
        else:
            Eager(rows, batch).activate(self.x, self.how, self.factor, self.out)


@dataclass(frozen=True, slots=True)
class Add:
    x: Tensor
    scale: float
    out: Tensor

    def __call__(self, rows: int, batch: Batch | None) -> None:
        self.out[:rows].add_(self.x[:rows], alpha=self.scale)


@dataclass(frozen=True, slots=True)
class Attention:
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cache: LayerCache
    out: Tensor
    angles: tuple[Tensor, Tensor] | None = None  # cosines and sines, if it rotates `q` and `k`

    def __call__(self, rows: int, batch: Batch | None) -> None:
        assert isinstance(batch, StagedBatch)
        slots = batch.paging(self.cache.spec.window).slots
        elementwise.rotate_and_store(self.q, self.k, self.v, self.cache, slots, self.angles)
        attention.attend(self.q, self.cache, self.out, batch)


@dataclass(frozen=True, slots=True)
class MixExperts:
    x: Tensor
    logits: Tensor
    experts: ExpertWeights
    out: Tensor
    add: bool
    most_own_rows: int | None = None  # Larger steps go to torch's grouped product.

    def __call__(self, rows: int, batch: Batch | None) -> None:
        experts, out = self.experts, self.out[:rows]
        routed, activate = (
            route(self.logits[:rows], experts.routing),
            partial(activated, experts.activation),
        )
        by_torch = self.most_own_rows is not None and rows > self.most_own_rows
        mixed = grouped.mix_experts(
            self.x[:rows], *routed, experts.inputs, activate, experts.output, by_torch=by_torch
        )
        (out.add_ if self.add else out.copy_)(mixed)


@dataclass(frozen=True, slots=True)
class Convolve:
    x: Tensor
    how: Convolution
    weight: Tensor  # [channels, taps]
    out: Tensor

    def __call__(self, rows: int, batch: Batch | None) -> None:
        assert isinstance(batch, StagedBatch)
        how = self.how
        recurrent.convolve(
            self.x, self.weight, how.bias, how.states, batch.spans, self.out, silu=how.silu
        )


@dataclass(frozen=True, slots=True)
class Recur:
    qkv: Sequence[Tensor]
    steps: Tensor
    rates: Tensor | None
    how: Recurrence
    out: Tensor
    most_own_rows: int | None = None  # Longer chunks go to flash-linear-attention.

    def __call__(self, rows: int, batch: Batch | None) -> None:
        assert isinstance(batch, StagedBatch)
        (q, k, v), how, delta_rule = self.qkv, self.how, self.rates is not None
        log_decays, rates = gates(rows, self.steps, self.rates, how)
        inputs, longest = (q, k, v, log_decays, rates), self.most_own_rows
        recurrent.recur(
            *inputs, how.states, batch.spans, self.out, delta_rule=delta_rule, longest=longest
        )
        if longest and rows > longest:
            from tokenlane.engine.backends.cuda.kernels import chunkwise  # It is optional.

            for own, state in states_of(batch, how.states, longer_than=longest):
                chunk = q[own], k[own], v[own], log_decays[own], rates[own]
                chunkwise.recur(*chunk, state, self.out[own], delta_rule=delta_rule)
        if how.skip is not None:
            out, values = (x[:rows].unflatten(1, (len(how.skip), -1)) for x in (self.out, v))
            out.addcmul_(values, how.skip[:, None])


@dataclass(frozen=True, slots=True)
class Adapt:
    x: Tensor
    adapters: Adapters
    chosen: Tensor
    stacked: list[tuple[Weights, Weights, Tensor]]  # for each projection, with its output

    @classmethod
    def stack(
        cls, x: Tensor, adapters: Adapters, chosen: Tensor, outs: Sequence[Tensor]
    ) -> "Adapt":
        stacked = [(*_stack(each, x, out), out) for each, out in zip(adapters, outs, strict=True)]
        return cls(x, adapters, chosen, stacked)

    def __call__(self, rows: int, batch: Batch | None) -> None:
        groups = grouped.Groups.sort(self.chosen[:rows], len(self.adapters[0]))
        for shrink, expand, out in self.stacked:
            grouped.add_adapters(self.x[:rows], groups, shrink, expand, out[:rows])


def _stack(adapters: Sequence[LowRank | None], x: Tensor, out: Tensor) -> tuple[Weights, Weights]:
    """Padded with zeros to the highest rank."""
    rank = max(len(each.shrink) for each in adapters if each)
    shrink = x.new_zeros(len(adapters), rank, x.shape[1])
    expand = x.new_zeros(len(adapters), out.shape[1], rank)
    for index, each in enumerate(adapters):
        if each:
            shrink[index, : len(each.shrink)], expand[index, :, : len(each.shrink)] = each
    return Weights(shrink, None), Weights(expand, None)


Launch = Linear | Norm | Activate | Add | Attention | MixExperts | Convolve | Recur | Adapt
