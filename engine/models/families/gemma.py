"""Gemma 3 and 4: norms before and after each sublayer, and a RoPE for each kind of attention."""

from dataclasses import replace
from typing import Any

from tokenlane.engine.models.base import UnsupportedModel
from tokenlane.engine.models.description import (
    Attention,
    Decoder,
    Experts,
    FeedForward,
    Layer,
    LayerEmbeddings,
    LayerInput,
    Rescale,
    Router,
)
from tokenlane.engine.models.families.parts import (
    QK_NORMS,
    activation_of,
    attention,
    experts,
    feed_forward,
    fused_experts,
)
from tokenlane.engine.models.rope import rope_of


def gemma3(config: Any) -> Decoder:
    if config.use_bidirectional_attention:
        raise UnsupportedModel("its attention is not causal")
    if config.attn_logit_softcapping:
        raise UnsupportedModel("it caps its attention's scores")
    scale, dense = (
        config.query_pre_attn_scalar**-0.5,
        _feed_forward(config, config.intermediate_size),
    )
    mixers = {x: replace(_attention(config, x), scale=scale) for x in set(config.layer_types)}
    layers = tuple((mixers[kind], dense) for kind in config.layer_types)
    return replace(_decoder(config, layers), norm_offset=1)


def gemma4(config: Any) -> Decoder:
    if config.use_bidirectional_attention == "all":
        raise UnsupportedModel("its attention is not causal")
    kinds = config.layer_types
    mixers = {kind: _attention_4(config, kind) for kind in set(kinds)}
    first_sharing = len(kinds) - config.num_kv_shared_layers
    owners = {kind: index for index, kind in enumerate(kinds[:first_sharing])}
    layers: list[Layer] = []
    for index, kind in enumerate(kinds):
        mixer, width = mixers[kind], config.intermediate_size
        if index >= first_sharing:
            if kind not in owners:
                raise UnsupportedModel("it reads another model's keys and values")
            mixer = replace(
                mixer, inputs=mixer.inputs[:1], qk_norms=QK_NORMS[:1], shares_with=owners[kind]
            )
            width *= 1 + config.use_double_wide_mlp
        dense = _feed_forward(config, width)
        second = _experts(config, dense) if getattr(config, "enable_moe_block", False) else dense
        layers.append((mixer, second, *_layer_input(config), Rescale("layer_scalar")))
    embeddings = LayerEmbeddings(
        width=_layer_input_width(config),
        table="embed_tokens_per_layer",
        projection="per_layer_model_projection",
        norm="per_layer_projection_norm",
    )
    return replace(
        _decoder(config, tuple(layers)),
        layer_embeddings=embeddings if embeddings.width else None,
        image_stand_in=config.pad_token_id or 0,
        stored_as=fused_experts(getattr(config, "moe_intermediate_size", 0) or 1, "experts"),
        ignored=tuple(
            f"layers.{i}.self_attn.{x}_" for i in range(first_sharing, len(kinds)) for x in "kv"
        ),
    )


def _decoder(config: Any, layers: tuple[Layer, ...]) -> Decoder:
    return Decoder(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        layers=layers,
        norm_epsilon=config.rms_norm_eps,
        embedding_scale=config.hidden_size**0.5,
        scales_images=False,
        logit_cap=config.final_logit_softcapping,
    )


def _attention(config: Any, kind: str) -> Attention:
    return replace(
        attention(config, rope_of(config, config.head_dim, kind)),
        qk_norms=QK_NORMS,
        norm_after="post_attention_layernorm",
        window=config.sliding_window if kind == "sliding_attention" else None,
    )


def _attention_4(config: Any, kind: str) -> Attention:
    """Layers with no window have wider heads, and stay causal within an image."""
    whole = kind == "full_attention"
    mixer = replace(
        _attention(config.per_layer_config[kind], kind), scale=1, norms_values=True, causal=whole
    )
    if whole and config.attention_k_eq_v:
        return replace(mixer, inputs=mixer.inputs[:2], keys_are_values=True)
    return mixer


def _feed_forward(config: Any, width: int) -> FeedForward:
    dense = feed_forward(width, config.hidden_activation, norm="pre_feedforward_layernorm")
    return replace(dense, norm_after="post_feedforward_layernorm")


def _experts(config: Any, dense: FeedForward) -> Experts:
    router = Router(
        name="router.proj",
        experts=config.num_experts,
        chosen=config.top_k_experts,
        scales="router.per_expert_scale",
        norm=("router.scale", config.hidden_size**-0.5),
    )
    return replace(
        experts(router, config.moe_intermediate_size, config.hidden_activation, "experts"),
        norm_before="pre_feedforward_layernorm_2",
        routed_norm="post_feedforward_layernorm_2",
        shared=replace(dense, norm_after="post_feedforward_layernorm_1"),
        norm_after=dense.norm_after,
    )


def _layer_input(config: Any) -> list[LayerInput]:
    sublayer = LayerInput(
        norm_before=None,
        inputs=("per_layer_input_gate",),
        output="per_layer_projection",
        norm_after="post_per_layer_input_norm",
        activation=activation_of(config.hidden_activation),
    )
    return [sublayer] if _layer_input_width(config) else []


def _layer_input_width(config: Any) -> int:
    """The unified models' config has no such key."""
    return getattr(config, "hidden_size_per_layer_input", 0)
