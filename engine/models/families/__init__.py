"""The families that have the fast path. Each is a function from a config to a `Decoder`."""

from collections.abc import Callable
from typing import Any

from tokenlane.engine.models.base import UnsupportedModel
from tokenlane.engine.models.description import Decoder
from tokenlane.engine.models.families import (
    gemma,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron,
    olmo,
    qwen,
    qwen_hybrid,
)

FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "granitemoeshared": granite.granite_moe,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "nemotron_h": nemotron.nemotron_h,
    "olmo2": olmo.olmo2,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl_text": qwen.qwen2_vl,
    "qwen2_vl_text": qwen.qwen2_vl,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen_hybrid.qwen3_5,
    "qwen3_5_text": qwen_hybrid.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen_hybrid.qwen3_5,
    "qwen3_vl_text": qwen.qwen3_vl,
    "smollm3": llama.smollm3,
}


def describe(text_config: Any) -> Decoder:
    """Raises `UnsupportedModel` for a model that no family describes exactly."""
    if text_config.model_type not in FAMILIES:
        raise UnsupportedModel(f"no family describes `{text_config.model_type}`")
    return FAMILIES[text_config.model_type](text_config)
