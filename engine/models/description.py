"""What a family says of a model, for `DecoderRunner`. Tensors have transformers' names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """Half a layer. It adds `norm_after(output(f(inputs(norm_before(x)))))` to `x`.

    Names are relative to the layer's, and lack `.weight` and `.bias`.
    """

    inputs: tuple[str, ...]
    output: str
    norm_before: str | None
    norm_after: str | None = None


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    """Its inputs give the queries, the keys and the values."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    rotary: bool = True
    # For the queries and the keys. A norm's length tells whether it spans one head or all.
    qk_norms: tuple[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class DenseFeedForward(Sublayer):
    """SwiGLU. Its inputs give the gates, and then what they multiply."""

    width: int


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    feed_forward: DenseFeedForward


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: Tensor  # half a head
    scale: float  # of the cosines and sines
    # In an image, whether each frequency follows a token's time (0), row (1) or column (2).
    axes: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A whole language model. A family often describes Llama's, and then says what differs."""

    hidden_size: int
    vocab_size: int
    layers: tuple[Layer, ...]
    rope: Rope
    norm_epsilon: float
    embedding_scale: float = 1
    residual_scale: float = 1  # of what each sublayer adds
    logit_scale: float = 1
    embeddings: str = "embed_tokens"  # The names beside it are those of the language model.
    final_norm: str = "norm"
    head: str = "lm_head"

    def with_mixers(self, **changes: Any) -> Self:
        return self.with_each_mixer(lambda _: changes)

    def with_each_mixer(self, changes: Callable[[int], dict[str, Any]]) -> Self:
        """`changes` takes a layer's index."""
        layers = (
            replace(x, mixer=replace(x.mixer, **changes(i))) for i, x in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def with_feed_forwards(self, **changes: Any) -> Self:
        layers = (replace(x, feed_forward=replace(x.feed_forward, **changes)) for x in self.layers)
        return replace(self, layers=tuple(layers))
