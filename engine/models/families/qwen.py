"""Qwen2 and Qwen3. The language models of Qwen-VL differ only in their positions."""

from dataclasses import replace
from typing import Any

from tokenlane.engine.models.description import Decoder, Rope, Router
from tokenlane.engine.models.families.llama import llama, with_windows
from tokenlane.engine.models.families.parts import (
    QK_NORMS,
    experts,
    feed_forward,
    fused_experts,
    head_size_of,
)
from tokenlane.engine.models.rope import rope_of


def qwen2(config: Any) -> Decoder:
    return with_windows(config)


def qwen3(config: Any) -> Decoder:
    return with_windows(config).with_attention(qk_norms=QK_NORMS)


def qwen3_moe(config: Any) -> Decoder:
    decoder = llama(config).with_attention(qk_norms=QK_NORMS, window=config.sliding_window)
    return with_experts(decoder, config)


def qwen2_vl(config: Any) -> Decoder:
    """Each axis of an image has a run of frequencies."""
    counts = config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = [axis for axis, count in enumerate(counts) for _ in range(count)]
    return qwen2(config).with_attention(
        rope=replace(rope_of(config, head_size_of(config)), axes=axes)
    )


def qwen3_vl(config: Any) -> Decoder:
    rope = with_axes_in_turn(rope_of(config, head_size_of(config)), config, [24, 20, 20])
    return llama(config).with_attention(qk_norms=QK_NORMS, rope=rope)


def with_axes_in_turn(rope: Rope, config: Any, default: list[int]) -> Rope:
    """For as long as each has frequencies left."""
    counts, places = (
        config.rope_parameters.get("mrope_section", default),
        len(rope.inverse_frequencies),
    )
    return replace(rope, axes=[at % 3 if at < 3 * counts[at % 3] else 0 for at in range(places)])


def with_experts(decoder: Decoder, config: Any) -> Decoder:
    """In all layers but those that the config keeps dense."""
    router = Router(
        name="mlp.gate",
        experts=config.num_experts,
        chosen=config.num_experts_per_tok,
        normalize=getattr(config, "norm_topk_prob", True),
    )
    sparse = experts(router, config.moe_intermediate_size, config.hidden_act)
    if width := getattr(config, "shared_expert_intermediate_size", 0):
        shared = feed_forward(width, config.hidden_act, "mlp.shared_expert", norm=None)
        sparse = replace(sparse, shared=shared, shared_gate="mlp.shared_expert_gate")
    step, dense = (
        getattr(config, "decoder_sparse_step", 1),
        getattr(config, "mlp_only_layers", None),
    )
    layers = set(range(step - 1, config.num_hidden_layers, step)) - set(dense or ())
    return decoder.with_experts(
        sparse, fused_experts(sparse.width), layers if router.experts else ()
    )
