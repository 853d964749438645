"""Rotary frequencies, from a config."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenlane.engine.models.base import UnsupportedModel
from tokenlane.engine.models.description import Rope


def rope_of(
    config: Any, head_size: int, layer_type: str | None = None, *, partial: bool = False
) -> Rope:
    """`partial`: the family may turn only the first part of each head."""
    own = {} if layer_type is None else {"layer_type": layer_type}
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := parameters["rope_type"]) == "default":
        size = int(head_size * parameters.get("partial_rotary_factor", 1)) if partial else head_size
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        divisors = torch.tensor(getattr(config, "rope_divisors", 1.0))  # A GGUF file may list them.
        return Rope(1.0 / parameters["rope_theta"] ** exponents / divisors)
    # `dynamic` too: it changes only past max_position_embeddings, where the context ends.
    inverse, scale = ROPE_INIT_FUNCTIONS[kind](config, **own)
    if 2 * len(inverse) != head_size and not partial:
        raise UnsupportedModel("it rotates only a part of each head")
    if kind != "longrope":
        return Rope(inverse, scale)
    length = parameters["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length + 1, **own)
    return Rope(inverse, scale, long=(length, long))


def switch_length(config: Any) -> int | None:
    """LongRoPE uses other frequencies, for all its tokens, once a sequence is longer than this."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for candidate in (parameters, *parameters.values()):  # Some models have a set per layer type.
        if isinstance(candidate, Mapping) and candidate.get("rope_type") == "longrope":
            return int(candidate["original_max_position_embeddings"])
    return None
