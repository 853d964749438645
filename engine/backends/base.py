"""What a backend offers a model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from tokenlane.engine.backends.operands import (
    Activation,
    Adapters,
    AttentionSpec,
    Convolution,
    ExpertWeights,
    LayerCache,
    Recurrence,
    Weights,
)
from tokenlane.engine.scheduling.batch import Batch, Chunk
from tokenlane.engine.weights.quantized import Matrix


class Operations(Protocol):
    """Tensors are [rows, width] with one row per token; rows past the step's last are ignored."""

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None: ...

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        """Normalizes each run of `len(weight)` columns, so it serves for heads too."""

    def rotate(self, heads: Tensor, head_size: int, cos: Tensor, sin: Tensor) -> None:
        """In place. The first dimensions of each head turn, twice as many as `cos` is wide."""

    def activate(self, x: Tensor, how: Activation, factor: Tensor | None, out: Tensor) -> None:
        """how(x) * factor. An `x` of one column serves for all."""

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        """Adds `scale * x` to `out`."""

    def attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, cache: LayerCache, out: Tensor
    ) -> None:
        """Writes all of the step's keys and values to the cache, then attends.

        Without them, an earlier layer has written to the same cache.
        """

    def mix_experts(
        self, x: Tensor, logits: Tensor, experts: ExpertWeights, out: Tensor, *, add: bool
    ) -> None: ...

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None:
        """`out` must not be `x`."""

    def recur(
        self,
        qkv: Sequence[Tensor],
        steps: Tensor,
        rates: Tensor | None,
        how: Recurrence,
        out: Tensor,
    ) -> None:
        """`steps` and `rates` have a column for each head. With `rates` it is the delta net."""

    def adapt(self, x: Tensor, adapters: Adapters, chosen: Tensor, outs: Sequence[Tensor]) -> None:
        """Adds to each projection. `chosen` is int64 [rows]: each one's adapter, or -1."""


class Program(Protocol):
    """Recorded operations, bound to their tensors."""

    def __call__(self, rows: int, batch: Batch | None = None) -> None:
        """Run on the first `rows` rows. Only what mixes tokens needs the batch."""


class Backend(Protocol):
    """Owns the layout of weights and caches on one device, and runs operations on them."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of activations

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        """From torch's [outputs, inputs]."""

    def pack_embeddings(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        """Or the head. These suffer most from quantizing, and must serve for `lookup`."""

    def pack_exact(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        """Never rounded: for routers, which are small, and tip easily."""

    def pack_experts(self, weight: Matrix, bias: Tensor | None, count: int) -> Weights:
        """One expert's outputs follow another's."""

    def pack_adapters(self, adapters: Adapters) -> Adapters: ...

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        """Rows of the original matrix, so that tied embeddings are held only once."""

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int: ...

    def allocate_cache(self, spec: AttentionSpec, blocks: int) -> LayerCache: ...

    def state_shape(self, heads: int, value_size: int, key_size: int) -> tuple[int, ...]:
        """Of one sequence's state in a `Recurrence`."""

    def allocate_states(self, slots: int, shape: tuple[int, ...]) -> Tensor: ...

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        """The batch as this backend's programs take it. It may serve only until the next."""

    def record(self, describe: Callable[[Operations], None]) -> Program:
        """`describe` must make the same calls on the same tensors every time."""
