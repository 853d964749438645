"""Granite: Llama with four multipliers. Some have experts, and Granite 4 has Mamba-2 layers."""

from dataclasses import replace
from typing import Any

from tokenlane.engine.models.description import Decoder, Experts, FeedForward, Mamba, Router
from tokenlane.engine.models.families.llama import llama
from tokenlane.engine.models.families.parts import (
    experts,
    feed_forward,
    fused_experts,
    layers_of_type,
    require_silu,
)
from tokenlane.engine.weights.lookup import Stored, either

_MOE, _EXPERTS = "block_sparse_moe", "block_sparse_moe.experts"


def granite(config: Any) -> Decoder:
    return replace(
        llama(config).with_attention(scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite_moe(config: Any) -> Decoder:
    """Beside the experts, or in their place, it may have a shared feed-forward."""
    decoder, shared = granite(config), None
    if width := getattr(config, "shared_intermediate_size", 0):
        shared = feed_forward(width, config.hidden_act, "shared_mlp")
        decoder = decoder.also_stored_as(
            {
                **fused_experts(width, "shared_mlp", "shared_mlp.input_linear"),
                shared.output: [Stored("shared_mlp.output_linear")],
            }
        )
        if not config.num_local_experts:
            return decoder.with_feed_forwards(**vars(shared))
    sparse, width = _experts(config, shared), config.intermediate_size
    older = {
        **fused_experts(width, _EXPERTS, f"{_MOE}.input_linear"),
        sparse.output: [Stored(f"{_MOE}.output_linear")],
        sparse.router.name: [Stored(f"{_MOE}.router.layer")],
    }
    return decoder.with_experts(sparse, either(fused_experts(width, _EXPERTS), older))


def granite_hybrid(config: Any) -> Decoder:
    require_silu(config.hidden_act)
    mamba = Mamba(
        norm_before="input_layernorm",
        inputs=("mamba.in_proj",),
        output="mamba.out_proj",
        module="mamba",
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        step_limits=getattr(config, "time_step_limit", None) or Mamba.step_limits,
    )
    decoder = granite_moe(config).with_mixer(
        mamba, layers_of_type(config, "mamba", "linear_attention")
    )
    return (
        decoder if config.position_embedding_type == "rope" else decoder.with_attention(rope=None)
    )


def _experts(config: Any, shared: FeedForward | None) -> Experts:
    router = Router(
        name=f"{_MOE}.router", experts=config.num_local_experts, chosen=config.num_experts_per_tok
    )
    sparse = experts(router, config.intermediate_size, config.hidden_act, _EXPERTS)
    return replace(sparse, shared=shared and replace(shared, norm_before=None))
