"""What the self-check runs for each kind of launch. Trials that are equal need to run only once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tokenlane.engine.backends.base import Operations
from tokenlane.engine.backends.cuda import launches
from tokenlane.engine.backends.operands import (
    Activation,
    Adapters,
    AttentionSpec,
    Convolution,
    ExpertWeights,
    Recurrence,
    Weights,
)
from tokenlane.engine.backends.scaling import Scaling
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.scheduling.blocks import blocks_for

# Two chunks that attend in tiles, a draft and a single token, as (start, end).
SPANS = ((70, 105), (0, 17), (30, 32), (150, 151))
_WINDOW, _SOFT_CAP = 77, 2.0  # A model's own would change nothing in so small a trial.

# Does its operations on fresh inputs, the same each time, and returns what they write.
Trial = Callable[[Operations, "Inputs"], list[Tensor]]


class Inputs:
    """Random tensors, the same for the kernels and for torch."""

    def __init__(self, backend: TorchBackend, rows: int) -> None:
        self.backend, self.rows = backend, rows
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(self.backend.device, self.backend.dtype)


@dataclass(frozen=True)
class _Norm:
    width: int
    size: int
    residual: bool

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        x, out = (inputs.normal(inputs.rows, self.width) for _ in range(2))
        if self.residual:
            weights = Weights(inputs.normal(self.width, 16) / 4, None)
            ops.linear(inputs.normal(inputs.rows, 16), weights, x, add=True)
        ops.rms_norm(x, inputs.normal(self.size), 1e-5, out)
        return [x, out]


@dataclass(frozen=True)
class _QuantizedLinear:
    """The model's own weights, of which one of each shape and type is tried."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    weights: Weights = field(compare=False)
    inputs: int

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        out = inputs.normal(inputs.rows, self.shape[0])
        ops.linear(inputs.normal(inputs.rows, self.inputs), self.weights, out)
        return [out.T if len(out) > self.shape[0] else out]  # A short row may come to nearly 0.


@dataclass(frozen=True)
class _Activate:
    width: int
    how: Activation

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        gate, up = inputs.normal(inputs.rows, 2 * self.width).chunk(2, dim=1)
        ops.activate(gate, self.how, up, gate)
        return [gate]


@dataclass(frozen=True)
class _Attention:
    spec: AttentionSpec  # without its sinks, so that equal layers compare equal
    heads: int
    sinks: bool
    frequencies: int
    writes: bool

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        sinks = inputs.normal(self.heads).float() + 3 if self.sinks else None
        spec, rows = replace(self.spec, sinks=sinks), inputs.rows
        cache = inputs.backend.allocate_cache(spec, sum(blocks_for(end) for _, end in SPANS))
        for stored in (cache.keys, cache.values):
            stored.copy_(inputs.normal(*stored.shape))
        widths = (
            self.heads * spec.key_size,
            *(x[0, 0].numel() for x in (cache.keys, cache.values)),
        )
        qkv = inputs.normal(rows, sum(widths))
        q, k, v = qkv.split_with_sizes(widths, dim=1)
        q *= spec.key_size**-0.5 / spec.scale  # Steeper scores would magnify rounding.
        if self.frequencies:
            angles, heads = (
                inputs.normal(rows, self.frequencies),
                qkv[:, : -widths[2]] if self.writes else q,
            )
            ops.rotate(heads, spec.key_size, angles.cos(), angles.sin())
        out = inputs.normal(rows, self.heads * spec.value_size)
        ops.attend(q, k if self.writes else None, v if self.writes else None, cache, out)
        return [out, cache.keys, cache.values]


@dataclass(frozen=True)
class _Experts:
    """The model's own, as in `_QuantizedLinear`."""

    width: int
    kinds: tuple[tuple[torch.Size, torch.dtype], ...]
    most_own_rows: int | None
    experts: ExpertWeights = field(compare=False)

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        x, out = (inputs.normal(inputs.rows, self.width) for _ in range(2))
        logits = inputs.normal(inputs.rows, len(self.experts.output.data))
        ops.mix_experts(x, logits, self.experts, out, add=False)
        return [out]


@dataclass(frozen=True)
class _Convolve:
    shape: torch.Size
    how: Convolution = field(compare=False)

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        x, out = (inputs.normal(inputs.rows, self.shape[1]) for _ in range(2))
        states = inputs.normal(len(SPANS), *self.how.states.shape[1:]).float()
        ops.convolve(x, replace(self.how, states=states), out)
        return [out, states]


@dataclass(frozen=True)
class _Recur:
    widths: tuple[int, ...]
    delta_rule: bool
    most_own_rows: int | None
    how: Recurrence = field(compare=False)

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        widths = (*self.widths, *[len(self.how.decays)] * 2, self.widths[2])
        *qkv, steps, rates, out = (inputs.normal(inputs.rows, width) for width in widths)
        states = inputs.normal(len(SPANS), *self.how.states.shape[1:]).float()
        ops.recur(
            qkv, steps, rates if self.delta_rule else None, replace(self.how, states=states), out
        )
        return [out, states.flatten(1)]


@dataclass(frozen=True)
class _Adapt:
    widths: tuple[int, ...]  # of the input, and of each output
    adapters: Adapters = field(compare=False)

    def __call__(self, ops: Operations, inputs: Inputs) -> list[Tensor]:
        x, *outs = (inputs.normal(inputs.rows, width) for width in self.widths)
        chosen = torch.arange(inputs.rows, device=x.device) % (len(self.adapters[0]) + 1) - 1
        ops.adapt(x, self.adapters, chosen, outs)
        return outs


def trial_of(launch: launches.Launch) -> Trial | None:
    match launch:
        case launches.Norm():
            return _Norm(launch.x.shape[1], len(launch.weight), launch.residual is not None)
        case launches.Linear(weights=Weights(data=codes, scaling=Scaling(inputs=inputs))):
            return _QuantizedLinear(codes.shape, codes.dtype, launch.weights, inputs)
        case launches.Activate(how=Activation(function="silu" | "gelu")):
            return _Activate(launch.x.shape[1], launch.how)
        case launches.MixExperts(experts=experts):
            kinds = tuple((x.data.shape, x.data.dtype) for x in (*experts.inputs, experts.output))
            return _Experts(launch.x.shape[1], kinds, launch.most_own_rows, experts)
        case launches.Convolve():
            return _Convolve(launch.how.weight.shape, launch.how)
        case launches.Recur():
            widths = tuple(x.shape[1] for x in launch.qkv)
            return _Recur(widths, launch.rates is not None, launch.most_own_rows, launch.how)
        case launches.Adapt():
            widths = (launch.x.shape[1], *(out.shape[1] for _, _, out in launch.stacked))
            return _Adapt(widths, launch.adapters)
        case launches.Attention():
            spec = launch.cache.spec
            return _Attention(
                replace(
                    spec,
                    sinks=None,
                    window=_WINDOW if spec.window else None,
                    soft_cap=_SOFT_CAP if spec.soft_cap else None,
                ),
                heads=launch.q.shape[1] // spec.key_size,
                sinks=spec.sinks is not None,
                frequencies=launch.angles[0].shape[1] if launch.angles else 0,
                writes=launch.k is not None,
            )
    return None  # Sums, other activations and other linears are torch's own.
