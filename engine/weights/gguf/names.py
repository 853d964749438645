"""GGUF's tensors under the names that the families' descriptions look for."""

import re
from collections.abc import Mapping

_PROJECTIONS = ("gate", "up", "down")


def _feed_forward(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{x}{suffix}": f"{module}.{x}_proj" for x in (*_PROJECTIONS, "gate_up")}


def _attention(module: str) -> dict[str, str]:
    return {f"attn_{x}": f"{module}.{x[0]}_proj" for x in ("q", "k", "v", "output")}


def _recurrent(module: str) -> dict[str, str]:
    own = {"in": "in_proj", "out": "out_proj", "conv1d": "conv1d", "norm": "norm"}
    own |= {"a": "A_log", "d": "D", "dt.bias": "dt_bias"}
    return {f"ssm_{theirs}": f"{module}.{ours}" for theirs, ours in own.items()}


# A key with an ending, such as `ssm_dt.bias`, names one tensor. Others keep their endings.
_USUAL = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    **_attention("self_attn"),
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **_feed_forward("mlp"),
    "ffn_gate_inp": "mlp.gate",
    **_feed_forward("mlp.experts", "_exps"),
}
_GRANITE = {
    "ffn_gate_inp": "block_sparse_moe.router",
    **_feed_forward("block_sparse_moe.experts", "_exps"),
    **_feed_forward("shared_mlp"),
    **_feed_forward("shared_mlp", "_shexp"),
    **_recurrent("mamba"),
}
_DELTA_NET = {
    **_recurrent("linear_attn"),
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    **_feed_forward("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_LFM2 = {
    "token_embd_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    **{f"ffn_{x}": f"feed_forward.w{n}" for x, n in zip(_PROJECTIONS, "132", strict=True)},
    **{
        f"ffn_{x}_exps": f"feed_forward.experts.w{n}"
        for x, n in zip(_PROJECTIONS, "132", strict=True)
    },
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_NEMOTRON = {
    "token_embd": "embeddings",
    "output_norm": "norm_f",
    "attn_norm": "norm",
    **_attention("mixer"),
    **_recurrent("mixer"),
    **_feed_forward("mixer"),
    **_feed_forward("mixer.experts", "_exps"),
    **_feed_forward("mixer.shared_experts", "_shexp"),
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in "12"},
    **_feed_forward("experts", "_exps"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_BY_MODEL_TYPE: dict[str, Mapping[str, str]] = {
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _GRANITE),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _DELTA_NET),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM2),
    **dict.fromkeys(("gemma3_text", "gemma4_text"), _GEMMA),
    "nemotron_h": _NEMOTRON,
    "gpt_oss": {"ffn_gate_inp": "mlp.router", "ffn_down_exps": "mlp.experts.down"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}


def layer_of(name: str) -> int | None:
    return int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else None


def tensor_name(name: str, model_type: str) -> str:
    """One that is not known stays as it is, and the runner refuses it."""
    layer, known = layer_of(name), _USUAL | dict(_BY_MODEL_TYPE.get(model_type, {}))
    own = name if layer is None else name.split(".", 2)[2]
    module, (stem, _, ending) = (
        "model" if layer is None else f"model.layers.{layer}",
        own.rpartition("."),
    )
    if name.startswith("output."):
        return f"lm_head.{ending}"
    if own in known:
        return f"{module}.{known[own]}"
    return f"{module}.{known[stem]}.{ending}" if stem in known else name
