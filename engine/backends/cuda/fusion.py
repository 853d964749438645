"""Turns a model's operations into kernel launches, joining those that one kernel can do."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from tokenlane.engine.backends.base import Operations
from tokenlane.engine.backends.cuda.launches import (
    Activate,
    Adapt,
    Add,
    Attention,
    Convolve,
    Launch,
    Linear,
    MixExperts,
    Norm,
    Recur,
)
from tokenlane.engine.backends.operands import (
    Activation,
    Adapters,
    Convolution,
    ExpertWeights,
    LayerCache,
    Recurrence,
    Weights,
)
from tokenlane.engine.scheduling.batch import Batch

_LONE_ROTATION = "a rotation must be of queries and keys, just before they attend"


def fuse(describe: Callable[[Operations], None]) -> list[Launch]:
    recorder = _Recorder()
    describe(recorder)
    if recorder.rotation:
        raise ValueError(_LONE_ROTATION)
    return recorder.launches


def run(launches: list[Launch], rows: int, batch: Batch | None = None) -> None:
    for launch in launches if rows else ():
        launch(rows, batch)


class _Recorder:
    """Joins a residual sum to the norm after it, and a rotation to its attention."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.rotation: tuple[Tensor, Tensor, Tensor] | None = None

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None:
        self._append(Linear(x, weights, out, add))

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        norm, last = Norm(x, weight, epsilon, out, None), self.launches[-1:]
        if last and isinstance(last[0], Linear) and last[0].add and last[0].out is x:
            self.launches.pop()
            norm = replace(norm, residual=last[0])
        self._append(norm)

    def rotate(self, heads: Tensor, head_size: int, cos: Tensor, sin: Tensor) -> None:
        if self.rotation:
            raise ValueError(_LONE_ROTATION)
        if not (cos.is_contiguous() and sin.is_contiguous()):
            raise ValueError("the kernels need cosines and sines with no gaps")
        self.rotation = (heads, cos, sin)

    def activate(self, x: Tensor, how: Activation, factor: Tensor | None, out: Tensor) -> None:
        self._append(Activate(x, how, factor, out))

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        self._append(Add(x, scale, out))

    def attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, cache: LayerCache, out: Tensor
    ) -> None:
        launch = Attention(q, k, v, cache, out)
        if self.rotation:
            heads, cos, sin = self.rotation
            parts = (heads[:, : q.shape[1]], heads[:, q.shape[1] :])
            if _same(parts[0], q) and (not parts[1].numel() if k is None else _same(parts[1], k)):
                launch, self.rotation = replace(launch, angles=(cos, sin)), None
        self._append(launch)

    def mix_experts(
        self, x: Tensor, logits: Tensor, experts: ExpertWeights, out: Tensor, *, add: bool
    ) -> None:
        self._append(MixExperts(x, logits, experts, out, add))

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None:
        self._append(Convolve(x, convolution, convolution.weight.T.contiguous(), out))

    def recur(
        self,
        qkv: Sequence[Tensor],
        steps: Tensor,
        rates: Tensor | None,
        how: Recurrence,
        out: Tensor,
    ) -> None:
        self._append(Recur(qkv, steps, rates, how, out))

    def adapt(self, x: Tensor, adapters: Adapters, chosen: Tensor, outs: Sequence[Tensor]) -> None:
        self._append(Adapt.stack(x, adapters, chosen, outs))

    def _append(self, launch: Launch) -> None:
        if self.rotation:
            raise ValueError(_LONE_ROTATION)
        self.launches.append(launch)


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())
