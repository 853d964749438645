"""What the operations take, besides rows of activations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from tokenlane.engine.backends.scaling import Scaling

Function = Literal["identity", "silu", "gelu", "sigmoid", "relu2", "clamped_silu"]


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
    causal: bool = False  # even within an image whose tokens see each other


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One attention layer and its keys and values, in the backend's layout."""

    spec: AttentionSpec
    keys: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True)
class Activation:
    """`gelu` is the form with tanh. `clamped_silu` also clamps its factor, and adds 1 to it."""

    function: Function
    steepness: float = 1
    limit: float = math.inf


IDENTITY, SILU, SIGMOID = Activation("identity"), Activation("silu"), Activation("sigmoid")


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    """How a router's logits give each token its experts, and their shares."""

    chosen: int
    sigmoid: bool  # or else softmax
    normalize: bool  # the chosen scores, so that they sum to 1
    scales: Tensor  # fp32 [experts], on the shares after that
    bias: Tensor | None = None  # likewise, on the scores, for the choice alone


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertWeights:
    """Feed-forwards of one shape, from `Backend.pack_experts`."""

    inputs: Sequence[Weights]  # What is activated, and then any factor on that.
    output: Weights
    width: int
    activation: Activation
    routing: Routing


@dataclass(frozen=True, slots=True)
class Convolution:
    """Of each channel, over its last inputs. The tensors are fp32."""

    weight: Tensor  # [taps, channels], the latest last
    bias: Tensor | None
    silu: bool
    states: Tensor  # [slots, taps - 1, channels]


@dataclass(frozen=True, slots=True, kw_only=True)
class Recurrence:
    """Each head keeps a matrix S. For each token, with step = softplus(its own + step_bias):

    S = exp(decay * step) * S + rate * v k', and out = S q + skip * v. In Mamba-2 the rate is the
    step. The gated delta net has sigmoid(its own) for a rate, normalizes q and k, and writes only
    what the decayed state lacks, v - S k. Neighbouring heads may share their q and k.
    """

    key_size: int
    decays: Tensor  # fp32 [heads], like the next two
    step_bias: Tensor
    skip: Tensor | None
    step_limits: tuple[float, float]
    states: Tensor  # fp32 [slots, *Backend.state_shape]


class LowRank(NamedTuple):
    """What a LoRA adapter adds to one projection: expand(shrink(x))."""

    shrink: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank]


# For each projection of one input, what each adapter has. Backends pack it into the same form.
Adapters = Sequence[Sequence[LowRank | None]]
