"""The sublayers that most families have, under their usual names."""

from typing import Any

from tokenlane.engine.backends.operands import SILU, Activation
from tokenlane.engine.models.base import UnsupportedModel
from tokenlane.engine.models.description import (
    Attention,
    Experts,
    FeedForward,
    Rope,
    Router,
)
from tokenlane.engine.weights.lookup import StoredAs, parts_of

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation("gelu")),
    "relu2": Activation("relu2"),
}


def head_size_of(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def attention(config: Any, rope: Rope | None, module: str = "self_attn") -> Attention:
    if not getattr(config, "is_causal", True):
        raise UnsupportedModel("its attention is not causal")
    return Attention(
        norm_before="input_layernorm",
        inputs=tuple(f"{module}.{name}_proj" for name in "qkv"),
        output=f"{module}.o_proj",
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size_of(config),
        scale=head_size_of(config) ** -0.5,
        rope=rope,
    )


def feed_forward(
    width: int, activation: str, module: str = "mlp", norm: str | None = "post_attention_layernorm"
) -> FeedForward:
    return FeedForward(
        norm_before=norm,
        inputs=(f"{module}.gate_proj", f"{module}.up_proj"),
        output=f"{module}.down_proj",
        width=width,
        activation=activation_of(activation),
    )


def experts(router: Router, width: int, activation: str, module: str = "mlp.experts") -> Experts:
    return Experts(router=router, **vars(feed_forward(width, activation, module)))


def fused_experts(width: int, module: str = "mlp.experts", fused: str = "") -> StoredAs:
    halves = {f"{module}.gate_proj": width, f"{module}.up_proj": width}
    return parts_of(fused or f"{module}.gate_up_proj", halves)


def activation_of(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedModel(f"its activation is `{name}`")
    return _ACTIVATIONS[name]


def require_silu(name: str) -> None:
    if activation_of(name) != SILU:
        raise UnsupportedModel(f"its recurrent layers' activation is `{name}`")


def layers_of_type(config: Any, *kinds: str) -> list[int]:
    return [index for index, kind in enumerate(config.layer_types) if kind in kinds]
