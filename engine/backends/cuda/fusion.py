"""Turns a model's operations into kernel launches, joining those that one kernel can do."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from tokenlane.engine.backends.base import LayerCache, Operations, Weights
from tokenlane.engine.backends.cuda.kernels import attention, elementwise, linear
from tokenlane.engine.backends.cuda.staging import StagedBatch
from tokenlane.engine.scheduling.batch import Batch

_LONE_ROTATION = "a rotation must be of queries and keys, just before they attend"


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
class GatedSilu:
    gate: Tensor
    up: Tensor
    out: Tensor

    def __call__(self, rows: int, batch: Batch | None) -> None:
        elementwise.gated_silu(rows, self.gate, self.up, self.out)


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
    k: Tensor
    v: Tensor
    cache: LayerCache
    out: Tensor
    angles: tuple[Tensor, Tensor] | None = None  # cosines and sines, if it rotates `q` and `k`

    def __call__(self, rows: int, batch: Batch | None) -> None:
        assert isinstance(batch, StagedBatch)
        elementwise.rotate_and_store(self.q, self.k, self.v, self.cache, batch.slots, self.angles)
        attention.attend(self.q, self.cache, self.out, batch)


Launch = Linear | Norm | GatedSilu | Add | Attention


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

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        if self.rotation:
            raise ValueError(_LONE_ROTATION)
        if not (cos.is_contiguous() and sin.is_contiguous()):
            raise ValueError("the kernels need cosines and sines with no gaps")
        self.rotation = (heads, cos, sin)

    def gated_silu(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        self._append(GatedSilu(gate, up, out))

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        self._append(Add(x, scale, out))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, out: Tensor) -> None:
        launch = Attention(q, k, v, cache, out)
        if self.rotation:
            heads, cos, sin = self.rotation
            parts = (heads[:, : q.shape[1]], heads[:, q.shape[1] :])
            if all(_same(*pair) for pair in zip(parts, (q, k), strict=True)):
                launch, self.rotation = replace(launch, angles=(cos, sin)), None
        self._append(launch)

    def _append(self, launch: Launch) -> None:
        if self.rotation:
            raise ValueError(_LONE_ROTATION)
        self.launches.append(launch)


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())
