"""Nemotron-H and Nemotron 3. A layer is only Mamba-2, attention, a feed-forward or experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenlane.engine.models.base import UnsupportedModel
from tokenlane.engine.models.description import (
    Decoder,
    Experts,
    FeedForward,
    Mamba,
    Router,
    Sublayer,
)
from tokenlane.engine.models.families.parts import activation_of, attention, require_silu


def nemotron_h(config: Any) -> Decoder:
    kinds: dict[str, Callable[[], Sublayer]] = {
        **dict.fromkeys(("mamba", "linear_attention"), lambda: _mamba(config)),
        **dict.fromkeys(("attention", "full_attention"), lambda: attention(config, None, "mixer")),
        "mlp": lambda: _feed_forward(config, "mixer", config.intermediate_size),
        "moe": lambda: _experts(config),
    }
    return Decoder(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        layers=tuple((replace(kinds[x](), norm_before="norm"),) for x in config.layers_block_type),
        norm_epsilon=config.layer_norm_epsilon,
        embeddings="embeddings",
        final_norm="norm_f",
    )


def _mamba(config: Any) -> Mamba:
    require_silu(config.mamba_hidden_act)
    return Mamba(
        norm_before=None,
        inputs=("mixer.in_proj",),
        output="mixer.out_proj",
        module="mixer",
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        step_limits=tuple(config.time_step_limit),
    )


def _feed_forward(config: Any, module: str, width: int) -> FeedForward:
    return FeedForward(
        norm_before=None,
        inputs=(f"{module}.up_proj",),
        output=f"{module}.down_proj",
        width=width,
        activation=activation_of(config.mlp_hidden_act),
        gated=False,
    )


def _experts(config: Any) -> Experts:
    if config.topk_group < config.n_group:
        raise UnsupportedModel("it chooses its experts by groups")
    router = Router(
        name="mixer.gate",
        experts=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        sigmoid=True,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        bias="mixer.gate.e_score_correction_bias",
    )
    return Experts(
        router=router,
        shared=_feed_forward(
            config, "mixer.shared_experts", config.moe_shared_expert_intermediate_size
        ),
        latent=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj")
        if config.moe_latent_size
        else None,
        **vars(_feed_forward(config, "mixer.experts", config.moe_intermediate_size)),
    )
