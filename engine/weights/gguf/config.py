"""A GGUF model in transformers' terms: its config, and its tensors' names."""

import re
from collections.abc import Mapping
from typing import Any

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.json_object import Json

ARCHITECTURES = ("granite", "llama", "olmo2", "qwen2", "qwen3", "smollm3")  # also `model_type`s
# llama.cpp rotates neighbouring dimensions in these, so its converter interleaves a head's halves.
INTERLEAVED = ("granite", "llama", "smollm3")

_REQUIRED = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
# Other models share these architectures' names, and differ in these keys.
_VARIANTS = {
    "expert_count": "experts",
    "attention.sliding_window": "a sliding window",
    "pooling_type": "pooling",
}
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def model_config(metadata: Mapping[str, Any], *, tied: bool) -> Json:
    """Raises `KeyError` for a key that the file lacks."""
    if (kind := metadata["general.architecture"]) not in ARCHITECTURES:
        raise ConfigError(f"its architecture `{kind}` is not one of {', '.join(ARCHITECTURES)}")
    own = {k.removeprefix(f"{kind}."): v for k, v in metadata.items() if k.startswith(f"{kind}.")}
    for key, what in _VARIANTS.items():
        if own.get(key):
            raise ConfigError(
                f"it is a `{kind}` model with {what}, which cannot be served from GGUF"
            )
    config = {name: metadata[f"{kind}.{key}"] for name, key in _REQUIRED.items()}
    config |= {"num_key_value_heads": (heads := config["num_attention_heads"])}
    config |= {"head_dim": config["hidden_size"] // heads}
    config |= {name: own[key] for name, key in _OPTIONAL.items() if key in own}
    if own.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        raise ConfigError("it rotates only a part of each head")
    return config | {
        "model_type": kind,
        "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
        "tie_word_embeddings": tied,
        "rope_parameters": _rope(own),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope(own: Mapping[str, Any]) -> Json:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10_000.0)}
    if (scaling := own.get("rope.scaling.type", "none")) == "none":
        return rope
    if scaling not in ("linear", "yarn"):
        raise ConfigError(f"its RoPE scaling `{scaling}` cannot be served from GGUF")
    given = {name: own.get(f"rope.scaling.{key}") for name, key in _SCALING.items()}
    return rope | {"rope_type": scaling} | {k: v for k, v in given.items() if v is not None}


def tensor_name(name: str) -> str:
    """One that is not known stays as it is, and the runner refuses it."""
    stem, _, ending = name.rpartition(".")
    if (layer := re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)) and layer[2] in _LAYER_NAMES:
        return f"model.layers.{layer[1]}.{_LAYER_NAMES[layer[2]]}.{ending}"
    return f"{_NAMES[stem]}.{ending}" if stem in _NAMES else name
