"""Granite's dense models: Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from tokenlane.engine.models.description import Decoder
from tokenlane.engine.models.families.llama import llama


def granite(config: Any) -> Decoder:
    return replace(
        llama(config).with_mixers(scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
