"""What a backend offers a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tokenlane.engine.backends.scaling import Scaling
from tokenlane.engine.scheduling.batch import Batch, Chunk
from tokenlane.engine.weights.quantized import Matrix


@dataclass(frozen=True, slots=True)
class Weights:
    """A linear layer, in the layout of the backend that packed it."""

    data: Tensor
    bias: Tensor | None
    scaling: Scaling | None = None  # if `data` holds codes
    order: Tensor | None = None  # the input that each of its columns meets, if they are shuffled


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None  # how many tokens a query sees, its own included
    soft_cap: float | None = None
    sinks: Tensor | None = None  # fp32 [query heads]


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One attention layer and its keys and values, in the backend's layout."""

    spec: AttentionSpec
    keys: Tensor
    values: Tensor


class Operations(Protocol):
    """Tensors are [rows, width] with one row per token; rows past the step's last are ignored."""

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None: ...

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        """Normalizes each run of `len(weight)` columns, so it serves for heads too."""

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        """In place. `cos` and `sin` are half a head wide."""

    def gated_silu(self, gate: Tensor, up: Tensor, out: Tensor) -> None: ...

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        """Adds `scale * x` to `out`."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, out: Tensor) -> None:
        """Writes all of the step's keys and values to the cache, then attends."""


class Program(Protocol):
    """Recorded operations, bound to their tensors."""

    def __call__(self, rows: int, batch: Batch | None = None) -> None:
        """Run on the first `rows` rows. Only attention needs the batch."""


class Backend(Protocol):
    """Owns the layout of weights and caches on one device, and runs operations on them."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of activations

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        """From torch's [outputs, inputs]."""

    def pack_embeddings(self, weight: Matrix, bias: Tensor | None = None) -> Weights:
        """Or the head. These suffer most from quantizing, and must serve for `lookup`."""

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        """Rows of the original matrix, so that tied embeddings are held only once."""

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int: ...

    def allocate_cache(self, spec: AttentionSpec, blocks: int) -> LayerCache: ...

    def stage(self, chunks: Sequence[Chunk]) -> Batch:
        """The batch as this backend's programs take it. It may serve only until the next."""

    def record(self, describe: Callable[[Operations], None]) -> Program:
        """`describe` must make the same calls on the same tensors every time."""
