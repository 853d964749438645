"""The families that have the fast path. Each is a function from a config to a `Decoder`."""

from collections.abc import Callable
from typing import Any

from tokenlane.engine.models.base import UnsupportedModel
from tokenlane.engine.models.description import Decoder
from tokenlane.engine.models.families import granite, llama, olmo, qwen

FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "granite": granite.granite,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "olmo2": olmo.olmo2,
    "qwen2": qwen.qwen2,
    "qwen2_vl_text": qwen.qwen2_vl,
    "qwen2_5_vl_text": qwen.qwen2_vl,
    "qwen3": qwen.qwen3,
    "qwen3_vl_text": qwen.qwen3_vl,
    "smollm3": llama.smollm3,
}


def describe(text_config: Any) -> Decoder:
    """Raises `UnsupportedModel` for a model that no family describes exactly."""
    if text_config.model_type not in FAMILIES:
        raise UnsupportedModel(f"no family describes `{text_config.model_type}`")
    return FAMILIES[text_config.model_type](text_config)
