"""Qwen3-Next, and Qwen3.5 and later: gated delta nets, with gated attention now and then."""

from dataclasses import replace
from typing import Any

import torch

from tokenlane.engine.models.description import Decoder, DeltaNet
from tokenlane.engine.models.families.parts import (
    QK_NORMS,
    attention,
    feed_forward,
    head_size_of,
    layers_of_type,
    require_silu,
)
from tokenlane.engine.models.families.qwen import with_axes_in_turn, with_experts
from tokenlane.engine.models.rope import rope_of
from tokenlane.engine.weights.lookup import Stored, StoredAs, either, parts_of

_QKV, _GATES, _RATES, _STEPS = (f"linear_attn.in_proj_{x}" for x in ("qkv", "z", "b", "a"))
_QUERIES, _OUTPUT_GATES = "self_attn.q_proj.queries", "self_attn.q_proj.gates"


def qwen3_5(config: Any) -> Decoder:
    """Dense, or with experts. Qwen3-Next differs only in how it stores its projections."""
    require_silu(config.hidden_act)
    size = head_size_of(config)
    rope = with_axes_in_turn(rope_of(config, size, partial=True), config, [11, 11, 10])
    gated = replace(
        attention(config, rope),
        inputs=(_QUERIES, "self_attn.k_proj", "self_attn.v_proj", _OUTPUT_GATES),
        qk_norms=QK_NORMS,
        gated=True,
    )
    delta_net = DeltaNet(
        norm_before="input_layernorm",
        inputs=(_QKV, _GATES, _RATES, _STEPS),
        output="linear_attn.out_proj",
        module="linear_attn",
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
    )
    dense = feed_forward(getattr(config, "intermediate_size", 0), config.hidden_act)
    by_head = parts_of("self_attn.q_proj", {_QUERIES: size, _OUTPUT_GATES: size}, gated.heads)
    decoder = Decoder(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        layers=((gated, dense),) * config.num_hidden_layers,
        norm_epsilon=config.rms_norm_eps,
        norm_offset=1,
        stored_as=either(by_head, _side_by_side(delta_net), _by_key_head(delta_net)),
    ).with_mixer(delta_net, layers_of_type(config, "linear_attention"))
    return with_experts(decoder, config) if getattr(config, "num_experts", 0) else decoder


def _by_key_head(net: DeltaNet) -> StoredAs:
    """As in Qwen3-Next: all that belongs to one head of keys lies together."""
    share = net.heads // net.key_heads
    widths = [net.key_size, net.key_size, share * net.value_size, share * net.value_size]
    rows = torch.arange(net.key_heads * sum(widths)).view(net.key_heads, -1).split(widths, 1)
    *qkv, gates = (each.flatten() for each in rows)
    return {
        _QKV: [Stored("linear_attn.in_proj_qkvz", torch.cat(qkv))],
        _GATES: [Stored("linear_attn.in_proj_qkvz", gates)],
        **parts_of("linear_attn.in_proj_ba", {_RATES: share, _STEPS: share}, net.key_heads),
    }


def _side_by_side(net: DeltaNet) -> StoredAs:
    """As in some GGUF files."""
    keys, values = net.key_heads * net.key_size, net.heads * net.value_size
    return {
        **parts_of("linear_attn.in_proj_qkv_z", {_QKV: 2 * keys + values, _GATES: values}),
        **parts_of("linear_attn.in_proj_b_a", {_RATES: net.heads, _STEPS: net.heads}),
    }
