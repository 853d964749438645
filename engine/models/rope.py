"""Rotary frequencies, for the scalings under which cached keys stay valid."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenlane.engine.models.base import UnsupportedModel


def frequencies(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    """The inverse frequencies, and the factor on their cosines and sines."""
    if switch_length(config) is not None:
        raise UnsupportedModel("its RoPE changes with the length of the sequence")
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        divisors = torch.tensor(getattr(config, "rope_divisors", 1.0))  # A GGUF file may list them.
        return 1.0 / parameters["rope_theta"] ** exponents / divisors, 1.0
    # `dynamic` too: it changes only past max_position_embeddings, where the context ends.
    inverse, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    if 2 * len(inverse) != head_size:
        raise UnsupportedModel("it rotates only a part of each head")
    return inverse, scale


def switch_length(config: Any) -> int | None:
    """LongRoPE uses other frequencies, for all its tokens, once a sequence is longer than this."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for candidate in (parameters, *parameters.values()):  # Some models have a set per layer type.
        if isinstance(candidate, Mapping) and candidate.get("rope_type") == "longrope":
            return int(candidate["original_max_position_embeddings"])
    return None
