"""A GGUF model's config, in transformers' terms."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tokenlane.engine.weights.gguf.header import TensorPlace
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.json_object import Json

_OPTIONAL = {
    "intermediate_size": "feed_forward_length",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
}
_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_WINDOW = "attention.sliding_window"
# Other models share the architectures' names, and differ in these keys, unless one is read.
_VARIANTS = {
    "expert_count": "experts",
    _WINDOW: "a sliding window",
    "pooling_type": "pooling",
    "expert_shared_feed_forward_length": "shared experts",
}
_LARGEST_GEMMA3_LAYERS = 62


class _File:
    """The keys under its architecture's name. It notes which have been read."""

    def __init__(self, metadata: Mapping[str, Any], tensors: dict[str, TensorPlace]) -> None:
        self._metadata, self.tensors, self.read = metadata, tensors, set[str]()
        self.architecture = metadata["general.architecture"]

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self._metadata[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if f"{self.architecture}.{key}" in self._metadata else default

    @property
    def layers(self) -> int:
        """Those for multi-token prediction follow them."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def by_layer(self, key: str) -> list[int]:
        value = self[key]
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def pop_floats(self, name: str) -> list[float]:
        """Some settings are stored as tensors."""
        if not (place := self.tensors.pop(f"{name}.weight", None)):
            return []
        return list(
            np.fromfile(place.file, np.float32, place.shape[0], offset=place.offset).tolist()
        )


def model_config(metadata: Mapping[str, Any], tensors: dict[str, TensorPlace]) -> Json:
    """Takes the tensors that are settings out. Raises `KeyError` for a key that the file lacks."""
    file = _File(metadata, tensors)
    if (kind := file.architecture) not in ARCHITECTURES:
        raise ConfigError(f"its architecture `{kind}` is not one of {', '.join(ARCHITECTURES)}")
    heads = max(file.by_layer("attention.head_count"))
    config = {
        "model_type": kind,
        "max_position_embeddings": file["context_length"],
        "hidden_size": file["embedding_length"],
        "num_hidden_layers": file.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": file["embedding_length"] // heads,
        "rms_norm_eps": file.get("attention.layer_norm_epsilon")
        or file["attention.layer_norm_rms_epsilon"],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": _rope(file),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    config |= {name: max(file.by_layer(key)) for name, key in _OPTIONAL.items() if file.get(key)}
    config |= ARCHITECTURES[kind](file, config)
    for key, what in _VARIANTS.items():
        if key not in file.read and file.get(key):
            raise ConfigError(
                f"it is a `{kind}` model with {what}, which cannot be served from GGUF"
            )
    unread = "rope.dimension_count" not in file.read
    if unread and file.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        raise ConfigError("it rotates only a part of each head")
    if divisors := file.pop_floats("rope_freqs"):  # Llama 3's scaling, worked out
        config["rope_divisors"] = divisors
    return config


def _rope(file: _File) -> Json:
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 10_000.0)}
    if long := file.pop_floats("rope_factors_long"):
        return rope | {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": file.pop_floats("rope_factors_short"),
            "original_max_position_embeddings": file["rope.scaling.original_context_length"],
            "attention_factor": file.get("rope.scaling.attn_factor"),
        }
    if (scaling := file.get("rope.scaling.type", "none")) == "none":
        return rope
    if scaling not in ("linear", "yarn"):
        raise ConfigError(f"its RoPE scaling `{scaling}` cannot be served from GGUF")
    given = {name: file.get(f"rope.scaling.{key}") for name, key in _SCALING.items()}
    return rope | {"rope_type": scaling} | {k: v for k, v in given.items() if v is not None}


def _partial_rope(file: _File, config: Json) -> Json:
    factor = {"partial_rotary_factor": file["rope.dimension_count"] / config["head_dim"]}
    return {"rope_parameters": config["rope_parameters"] | factor}


def _layer_types(marks: list[Any], marked: str) -> list[str]:
    return [marked if mark else "full_attention" for mark in marks]


def _all_but_each(file: _File, period: int | list[bool]) -> list[bool]:
    """A file gives either such a period, or the marks themselves."""
    if isinstance(period, list):
        return period[: file.layers]
    return [(index + 1) % period > 0 for index in range(file.layers)]


def _windows(file: _File, period: int) -> Json:
    marks = _all_but_each(file, file.get(f"{_WINDOW}_pattern", period) if file.get(_WINDOW) else 1)
    return {
        "sliding_window": file.get(_WINDOW) or 1,
        "layer_types": _layer_types(marks, "sliding_attention"),
    }


def _without_keys(file: _File) -> list[bool]:
    return [not heads for heads in file.by_layer("attention.head_count_kv")]


def _llama(file: _File, config: Json) -> Json:
    count = file.get("expert_count")
    return {"model_type": "mixtral", "num_local_experts": count} if count else {}


def _qwen3_moe(file: _File, config: Json) -> Json:
    return {"model_type": "qwen3_moe", "num_experts": file["expert_count"], "norm_topk_prob": True}


def _delta_net(model_type: str) -> Callable[[_File, Json], Json]:
    def describe(file: _File, config: Json) -> Json:
        marks = file.get("attention.recurrent_layers") or file.get("full_attention_interval", 4)
        return (_qwen3_moe(file, config) if file.get("expert_count") else {}) | {
            "model_type": model_type,
            "layer_types": _layer_types(_all_but_each(file, marks), "linear_attention"),
            "linear_conv_kernel_dim": file["ssm.conv_kernel"],
            "linear_key_head_dim": file["ssm.state_size"],
            "linear_num_key_heads": file["ssm.group_count"],
            "linear_num_value_heads": file["ssm.time_step_rank"],
            "linear_value_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
            "shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length", 0),
            **_partial_rope(file, config),
        }

    return describe


def _granite(file: _File, config: Json) -> Json:
    """A Granite 4 with neither experts nor Mamba layers calls its one feed-forward shared."""
    shared = file.get("expert_shared_feed_forward_length")
    return {"intermediate_size": shared} if shared else {}


def _granite_moe(file: _File, config: Json) -> Json:
    shared = file.get("expert_shared_feed_forward_length", 0)
    return {
        "model_type": "granitemoeshared" if shared else "granitemoe",
        "num_local_experts": file.get("expert_count", 0),
        "shared_intermediate_size": shared,
    }


def _granite_hybrid(file: _File, config: Json) -> Json:
    dense = {} if file.get("expert_count") else {"shared_intermediate_size": _dense_width(file)}
    return (
        _granite_moe(file, config)
        | dense
        | {
            "model_type": "granitemoehybrid",
            "layer_types": ["mamba" if mark else "attention" for mark in _without_keys(file)],
            "position_embedding_type": "rope"
            if file.get("rope.scaling.finetuned", True)
            else "nope",
            "mamba_n_heads": file["ssm.time_step_rank"],
            "mamba_n_groups": file["ssm.group_count"],
            "mamba_d_state": file["ssm.state_size"],
            "mamba_d_head": file["ssm.inner_size"] // file["ssm.time_step_rank"],
            "mamba_d_conv": file["ssm.conv_kernel"],
            "mamba_expand": file["ssm.inner_size"] // config["hidden_size"],
        }
    )


def _dense_width(file: _File) -> int:
    widths = (x.shape[0] for name, x in file.tensors.items() if name.endswith(".ffn_up.weight"))
    return next(widths, 0)


def _nemotron(file: _File, config: Json) -> Json:
    file.get("rope.dimension_count")  # It rotates nothing.
    signs = {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}
    kinds = [
        next(
            (kind for name, kind in signs.items() if f"blk.{index}.{name}.weight" in file.tensors),
            "-",
        )
        for index in range(file.layers)
    ]
    return {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(kinds),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": file["ssm.time_step_rank"],
        "mamba_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
        "n_groups": file["ssm.group_count"],
        "ssm_state_size": file["ssm.state_size"],
        "conv_kernel": file["ssm.conv_kernel"],
        "intermediate_size": _dense_width(file),
        "n_routed_experts": file.get("expert_count", 0),
        "n_group": file.get("expert_group_count", 1),
        "topk_group": file.get("expert_group_used_count", 1),
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale", 1.0),
        "moe_shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length", 0),
        "moe_latent_size": file.get("moe_latent_size"),
    }


def _lfm2(file: _File, config: Json) -> Json:
    own = {
        "layer_types": _layer_types(_without_keys(file), "conv"),
        "conv_L_cache": file["shortconv.l_cache"],
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }
    if not file.get("expert_count"):
        return own
    return own | {
        "model_type": "lfm2_moe",
        "num_experts": file["expert_count"],
        "num_dense_layers": file["leading_dense_block_count"],
        "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in file.tensors),
        "routed_scaling_factor": file.get("expert_weights_scale", 1.0),
    }


def _gpt_oss(file: _File, config: Json) -> Json:
    rope = config["rope_parameters"]
    return _windows(file, 2) | {
        "model_type": "gpt_oss",
        "num_local_experts": file["expert_count"],
        # As it was trained. Older files do not say.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _gemma3(file: _File, config: Json) -> Json:
    sliding = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10_000.0)}
    by_width = config["hidden_size"] // config["num_attention_heads"]  # No file says which it is.
    return _windows(file, 6) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": by_width
        if file.layers == _LARGEST_GEMMA3_LAYERS
        else config["head_dim"],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": sliding,
        },
    }


def _gemma4(file: _File, config: Json) -> Json:
    own, widths = _gemma3(file, config), file.by_layer("feed_forward_length")
    heads = dict(zip(own["layer_types"], file.by_layer("attention.head_count_kv"), strict=True))
    turning = [divisor == 1 for divisor in file.pop_floats("rope_freqs")]
    own["rope_parameters"]["full_attention"] |= {
        "rope_type": "proportional",
        "partial_rotary_factor": sum(turning) / len(turning),
    }
    first_whole = own["layer_types"].index("full_attention")
    return own | {
        "model_type": "gemma4_text",
        "global_head_dim": file["rope.dimension_count"],
        "head_dim": file["attention.key_length_swa"],
        "num_key_value_heads": heads["sliding_attention"],
        "num_global_key_value_heads": heads["full_attention"],
        "attention_k_eq_v": f"blk.{first_whole}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": bool(file.get("expert_count")),
        "num_experts": file.get("expert_count"),
        "top_k_experts": file.get("expert_used_count"),
    }


def _phi3(file: _File, config: Json) -> Json:
    original = file.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    return _partial_rope(file, config) | {
        "original_max_position_embeddings": original,
        "sliding_window": file.get(_WINDOW) or None,
    }


# For each, what differs from Llama's config. It is given that.
ARCHITECTURES: dict[str, Callable[[_File, Json], Json]] = {
    **dict.fromkeys(("olmo2", "qwen2", "qwen3", "smollm3"), lambda file, config: {}),
    "llama": _llama,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _delta_net("qwen3_next"),
    "qwen35": _delta_net("qwen3_5_text"),
    "qwen35moe": _delta_net("qwen3_5_moe_text"),
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitehybrid": _granite_hybrid,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    "gpt-oss": _gpt_oss,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
}
