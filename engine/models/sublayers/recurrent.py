"""The mixers that keep a fixed-size state for each sequence."""

import math

from torch import Tensor

from tokenlane.engine.backends.base import Operations
from tokenlane.engine.backends.operands import IDENTITY, SILU, Convolution, Recurrence
from tokenlane.engine.models.cache_spec import Capacity, FixedState
from tokenlane.engine.models.description import (
    DeltaNet,
    Mamba,
    Recurrent,
    ShortConvolution,
    Sublayer,
)
from tokenlane.engine.models.sublayers.base import PlainSublayer
from tokenlane.engine.models.sublayers.workspace import Workspace


class _Convolving(PlainSublayer):
    """Its first state holds a convolution's last inputs."""

    def __init__(
        self, sublayer: Sublayer, layer: int, space: Workspace, name: str, *shapes: tuple[int, ...]
    ) -> None:
        """`name` is the convolution's, and `shapes` are those of any other states."""
        super().__init__(sublayer, layer, space)
        self._taps = space.vector(layer, name).flatten(1).T.contiguous()
        bias = space.lookup.bias(f"{space.module(layer)}.{name}")
        self._bias = None if bias is None else space.on_device(bias)
        taps, channels = self._taps.shape
        self._shapes = [(taps - 1, channels), *shapes]
        self._convolved = space.buffer("convolved", channels)
        self.cache_use = FixedState(4 * sum(map(math.prod, self._shapes)))

    def allocate_cache(self, capacity: Capacity) -> None:
        self.states = [
            self._space.backend.allocate_states(capacity.states, x) for x in self._shapes
        ]

    def _convolve(self, ops: Operations, x: Tensor, *, silu: bool) -> None:
        if x.shape[1] != self._taps.shape[1]:
            raise ValueError(f"a convolution's weights do not have {x.shape[1]} channels")
        ops.convolve(x, Convolution(self._taps, self._bias, silu, self.states[0]), self._convolved)


class LoadedShortConvolution(_Convolving):
    """A convolution between two gates."""

    def __init__(self, sublayer: ShortConvolution, layer: int, space: Workspace) -> None:
        super().__init__(sublayer, layer, space, sublayer.convolution)
        self._projected = space.buffer("recurrent", 3 * self._convolved.shape[1])
        self.result = self.mixed = self._convolved

    def _compute(self, ops: Operations, x: Tensor) -> None:
        self._inputs(ops, x, self._projected)
        before, after, x = self._projected.chunk(3, 1)
        ops.activate(before, IDENTITY, x, x)
        self._convolve(ops, x, silu=False)
        ops.activate(after, IDENTITY, self.result, self.result)


class _Recurring(_Convolving):
    """Its second state holds a `Recurrence`'s matrices."""

    def __init__(self, sublayer: Recurrent, layer: int, space: Workspace) -> None:
        shape = space.backend.state_shape(sublayer.heads, sublayer.value_size, sublayer.key_size)
        super().__init__(sublayer, layer, space, f"{sublayer.module}.conv1d", shape)
        self._heads, self._key_size = sublayer.heads, sublayer.key_size
        self._keys = sublayer.key_heads * sublayer.key_size
        self._values = sublayer.heads * sublayer.value_size
        self._norm, logarithms, self._step_bias = (
            space.vector(layer, f"{sublayer.module}.{name}").flatten()
            for name in ("norm", "A_log", "dt_bias")
        )
        self._decays = -logarithms.exp()
        self.result = self.mixed = space.buffer("attended", self._values)

    def _split_inputs(self, ops: Operations, x: Tensor, *widths: int) -> tuple[Tensor, ...]:
        self._inputs(ops, x, projected := self._space.buffer("recurrent", sum(widths)))
        return projected.split_with_sizes(widths, 1)

    def _recurrence(self, skip: Tensor | None, step_limits: tuple[float, float]) -> Recurrence:
        return Recurrence(
            key_size=self._key_size,
            decays=self._decays,
            step_bias=self._step_bias,
            skip=skip,
            step_limits=step_limits,
            states=self.states[1],
        )


class LoadedDeltaNet(_Recurring):
    """Each head is normalized, and then gated."""

    def __init__(self, sublayer: DeltaNet, layer: int, space: Workspace) -> None:
        super().__init__(sublayer, layer, space)

    def _compute(self, ops: Operations, x: Tensor) -> None:
        widths, heads = (self._keys, self._keys, self._values), self._heads
        qkv, gates, rates, steps = self._split_inputs(ops, x, sum(widths), widths[2], heads, heads)
        self._convolve(ops, qkv, silu=True)
        how = self._recurrence(None, (0, math.inf))
        ops.recur(self._convolved.split_with_sizes(widths, 1), steps, rates, how, self.result)
        self._space.normalize(ops, self.result, self._norm, self.result)
        ops.activate(gates, SILU, self.result, self.result)


class LoadedMamba(_Recurring):
    """It is gated, and then normalized in as many groups as it has heads of keys."""

    def __init__(self, sublayer: Mamba, layer: int, space: Workspace) -> None:
        super().__init__(sublayer, layer, space)
        self._skip = space.vector(layer, f"{sublayer.module}.D").flatten()
        self._groups, self._step_limits = sublayer.key_heads, sublayer.step_limits

    def _compute(self, ops: Operations, x: Tensor) -> None:
        widths = (self._values, self._keys, self._keys)
        gates, vkq, steps = self._split_inputs(ops, x, widths[0], sum(widths), self._heads)
        self._convolve(ops, vkq, silu=True)
        qkv = self._convolved.split_with_sizes(widths, 1)[::-1]
        ops.recur(qkv, steps, None, self._recurrence(self._skip, self._step_limits), self.result)
        ops.activate(gates, SILU, self.result, self.result)
        groups = zip(
            self.result.chunk(self._groups, 1), self._norm.chunk(self._groups), strict=True
        )
        for group, weight in groups:
            self._space.normalize(ops, group, weight, group)
