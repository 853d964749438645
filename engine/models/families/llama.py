"""Llama, from which most other families start, and its nearest kin."""

from typing import Any

from tokenlane.engine.models.base import UnsupportedModel
from tokenlane.engine.models.description import Attention, Decoder, DenseFeedForward, Layer, Rope
from tokenlane.engine.models.rope import frequencies


def llama(config: Any) -> Decoder:
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedModel(f"its activation is `{config.hidden_act}`")
    if not getattr(config, "is_causal", True):
        raise UnsupportedModel("its attention is not causal")
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention = Attention(
        norm_before="input_layernorm",
        inputs=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.o_proj",
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        scale=head_size**-0.5,
    )
    feed_forward = DenseFeedForward(
        norm_before="post_attention_layernorm",
        inputs=("mlp.gate_proj", "mlp.up_proj"),
        output="mlp.down_proj",
        width=config.intermediate_size,
    )
    return Decoder(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        layers=(Layer(attention, feed_forward),) * config.num_hidden_layers,
        rope=Rope(*frequencies(config, head_size)),
        norm_epsilon=config.rms_norm_eps,
    )


def mistral(config: Any) -> Decoder:
    return llama(config).with_mixers(window=config.sliding_window)


def smollm3(config: Any) -> Decoder:
    uses_rope = config.no_rope_layers  # Despite its name, it holds 1 for the layers with RoPE.
    return with_windows(config).with_each_mixer(lambda index: {"rotary": bool(uses_rope[index])})


def with_windows(config: Any) -> Decoder:
    """Llama, with a sliding window in the layers for which `layer_types` names one."""
    windows = {"sliding_attention": config.sliding_window}
    return llama(config).with_each_mixer(lambda i: {"window": windows.get(config.layer_types[i])})
