"""What a family says of a model, for `DecoderRunner`. Tensors have transformers' names."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from tokenlane.engine.backends.operands import SILU, Activation
from tokenlane.engine.weights.lookup import StoredAs


@dataclass(frozen=True, eq=False)
class Rope:
    """Layers that have the same object share its angles."""

    inverse_frequencies: Tensor  # half as many as the dimensions of a head that turn
    scale: float = 1  # of the cosines and sines
    # In an image, whether each frequency follows a token's time (0), row (1) or column (2).
    axes: list[int] | None = None
    # LongRoPE: once a sequence is longer than that, all its tokens take these frequencies.
    long: tuple[int, Tensor] | None = None


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """A part of a layer. It adds `norm_after(output(f(inputs(norm_before(x)))))` to `x`.

    Names are relative to the layer's, and lack `.weight` and `.bias`. The inputs' results lie side
    by side, so one fused matrix may stand for several.
    """

    inputs: tuple[str, ...]
    output: str
    norm_before: str | None
    norm_after: str | None = None


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    """Its inputs give the queries, the keys and the values, and then any gates."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None = None
    # For the queries and the keys. A norm's length tells whether it spans one head or all.
    qk_norms: tuple[str, ...] = ()
    norms_values: bool = False  # with no weight
    keys_are_values: bool = False  # before their norms. The inputs then give no values.
    shares_with: int | None = None  # a layer whose cache it reads. The inputs give only queries.
    gated: bool = False  # The result is multiplied by the gates' sigmoid.
    sinks: str | None = None
    causal: bool = False  # even within an image whose tokens see each other


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Sublayer):
    """Its inputs give a, b and x, and the result is b * convolution(a * x)."""

    convolution: str


@dataclass(frozen=True, kw_only=True)
class Recurrent(Sublayer):
    """A convolution, a `Recurrence`, and a norm with a gate. `module` holds their tensors."""

    module: str
    heads: int
    key_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Recurrent):
    """Its inputs give the queries, keys, values, gates, rates and steps."""


@dataclass(frozen=True, kw_only=True)
class Mamba(Recurrent):
    """Mamba-2. Its inputs give the gates, values, keys, queries and steps."""

    step_limits: tuple[float, float] = (0, math.inf)


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    """Its inputs give what is activated, and then, if it is gated, what that multiplies."""

    width: int
    activation: Activation = SILU
    gated: bool = True


@dataclass(frozen=True, kw_only=True)
class Router:
    """The names of its tensors, and the settings of a `Routing`."""

    name: str
    experts: int
    chosen: int
    sigmoid: bool = False
    normalize: bool = True
    scale: float = 1
    scales: str | None = None
    bias: str | None = None
    # If it reads the residual through a norm of its own: that weight, and a factor on it.
    norm: tuple[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """Feed-forwards of which each token takes a few. Each of its matrices holds all of theirs."""

    router: Router
    latent: tuple[str, str] | None = None  # projections into a narrower space for them, and back
    routed_norm: str | None = None  # on their sum, before the shared one's result joins it
    shared: FeedForward | None = None  # for every token. With no norm, it has the same input.
    shared_gate: str | None = None  # whose sigmoid scales that one


@dataclass(frozen=True, kw_only=True)
class LayerInput(Sublayer):
    """A feed-forward whose activation multiplies this layer's share of `LayerEmbeddings`."""

    activation: Activation


@dataclass(frozen=True)
class Rescale:
    """Scales the whole residual by a stored number."""

    name: str


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings:
    """For each layer, a token's own embedding plus a normalized projection of the model's input."""

    width: int
    table: str
    projection: str
    norm: str


Layer = tuple[Sublayer | Rescale, ...]


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A whole language model. A family often describes Llama's, and then says what differs."""

    hidden_size: int
    vocab_size: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    norm_offset: float = 0  # added to each norm's stored weight, but for the recurrent layers' own
    embedding_scale: float = 1
    scales_images: bool = True  # by that too
    image_stand_in: int = 0  # the token whose `layer_embeddings` an image's tokens take
    layer_embeddings: LayerEmbeddings | None = None
    residual_scale: float = 1  # of what each sublayer adds
    logit_scale: float = 1
    logit_cap: float | None = None
    embeddings: str = "embed_tokens"  # The names beside it are those of the language model.
    final_norm: str = "norm"
    head: str = "lm_head"
    stored_as: StoredAs = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # the starts of names that a checkpoint may hold for nothing

    def with_attention(self, **changes: Any) -> Self:
        return self.with_each_attention(lambda _: changes)

    def with_each_attention(self, changes: Callable[[int], dict[str, Any]]) -> Self:
        """`changes` takes a layer's index."""
        return self._with_each(Attention, lambda index, x: replace(x, **changes(index)))

    def with_feed_forwards(self, **changes: Any) -> Self:
        return self._with_each(FeedForward, lambda _, x: replace(x, **changes))

    def with_mixer(self, mixer: Sublayer, layers: Iterable[int]) -> Self:
        """In the place of these layers' attention."""
        chosen = set(layers)
        return self._with_each(Attention, lambda index, x: mixer if index in chosen else x)

    def with_experts(
        self, experts: Experts, stored_as: StoredAs, layers: Iterable[int] | None = None
    ) -> Self:
        """In the place of these layers' feed-forwards, or of all."""
        chosen = set(range(len(self.layers)) if layers is None else layers)
        changed = self._with_each(FeedForward, lambda index, x: experts if index in chosen else x)
        return changed.also_stored_as(stored_as)

    def also_stored_as(self, more: StoredAs) -> Self:
        return replace(self, stored_as={**self.stored_as, **more})

    def _with_each(self, kind: type, change: Callable[[int, Any], Sublayer]) -> Self:
        layers = (
            tuple(change(index, x) if isinstance(x, kind) else x for x in layer)
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))
