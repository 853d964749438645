"""Llama, from which most other families start, and its nearest kin."""

from typing import Any

from tokenlane.engine.models.description import (
    Decoder,
    Router,
)
from tokenlane.engine.models.families.parts import (
    attention,
    experts,
    feed_forward,
    fused_experts,
    head_size_of,
)
from tokenlane.engine.models.rope import rope_of
from tokenlane.engine.weights.lookup import Stored, either


def llama(config: Any, *, partial_rope: bool = False) -> Decoder:
    rope = rope_of(config, head_size_of(config), partial=partial_rope)
    layer = (attention(config, rope), feed_forward(config.intermediate_size, config.hidden_act))
    return Decoder(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        layers=(layer,) * config.num_hidden_layers,
        norm_epsilon=config.rms_norm_eps,
    )


def mistral(config: Any) -> Decoder:
    return llama(config).with_attention(window=config.sliding_window)


def mixtral(config: Any) -> Decoder:
    router = Router(
        name="mlp.gate", experts=config.num_local_experts, chosen=config.num_experts_per_tok
    )
    older = {
        router.name: [Stored("block_sparse_moe.gate")],
        **{
            f"mlp.experts.{name}_proj": [Stored(f"block_sparse_moe.experts.w{number}")]
            for number, name in enumerate(("gate", "down", "up"), 1)
        },
    }
    width = config.intermediate_size
    sparse = experts(router, width, config.hidden_act)
    return mistral(config).with_experts(sparse, either(fused_experts(width), older))


def smollm3(config: Any) -> Decoder:
    uses_rope = config.no_rope_layers  # Despite its name, it holds 1 for the layers with RoPE.
    return with_windows(config).with_each_attention(
        lambda i: {} if uses_rope[i] else {"rope": None}
    )


def phi3(config: Any) -> Decoder:
    """Also Phi-4."""
    return (
        llama(config, partial_rope=True)
        .with_attention(inputs=("self_attn.qkv_proj",), window=config.sliding_window)
        .with_feed_forwards(inputs=("mlp.gate_up_proj",))
    )


def with_windows(config: Any) -> Decoder:
    """Llama, with a sliding window in the layers for which `layer_types` names one."""
    windows = {"sliding_attention": config.sliding_window}
    return llama(config).with_each_attention(
        lambda i: {"window": windows.get(config.layer_types[i])}
    )
