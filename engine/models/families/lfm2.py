"""LFM2: gated short convolutions, with attention now and then. Some have experts."""

from dataclasses import replace
from typing import Any

from tokenlane.engine.models.description import (
    Decoder,
    Experts,
    FeedForward,
    Router,
    ShortConvolution,
)
from tokenlane.engine.models.families.parts import attention, head_size_of, layers_of_type
from tokenlane.engine.models.rope import rope_of
from tokenlane.engine.weights.lookup import Stored, parts_of


def lfm2(config: Any) -> Decoder:
    width = config.intermediate_size
    if getattr(config, "block_auto_adjust_ff_dim", False):
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    mixer = replace(
        attention(config, rope_of(config, head_size_of(config))),
        norm_before="operator_norm",
        output="self_attn.out_proj",
        qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    )
    convolution = ShortConvolution(
        norm_before="operator_norm",
        inputs=("conv.in_proj",),
        output="conv.out_proj",
        convolution="conv.conv",
    )
    return Decoder(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        layers=((mixer, _feed_forward("feed_forward", width)),) * config.num_hidden_layers,
        norm_epsilon=config.norm_eps,
        final_norm="embedding_norm",
    ).with_mixer(convolution, layers_of_type(config, "conv"))


def lfm2_moe(config: Any) -> Decoder:
    router = Router(
        name="feed_forward.gate",
        experts=config.num_experts,
        chosen=config.num_experts_per_tok,
        sigmoid=True,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        bias="feed_forward.expert_bias" if config.use_expert_bias else None,
    )
    module, width = "feed_forward.experts", config.moe_intermediate_size
    sparse = Experts(router=router, **vars(_feed_forward(module, width)))
    fused = parts_of(f"{module}.gate_up_proj", dict.fromkeys(sparse.inputs, width))
    fused[sparse.output] = [Stored(f"{module}.down_proj")]
    return lfm2(config).with_experts(
        sparse, fused, range(config.num_dense_layers, config.num_hidden_layers)
    )


def _feed_forward(module: str, width: int) -> FeedForward:
    inputs = (f"{module}.w1", f"{module}.w3")
    return FeedForward(norm_before="ffn_norm", inputs=inputs, output=f"{module}.w2", width=width)
