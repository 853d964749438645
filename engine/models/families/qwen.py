"""Qwen2 and Qwen3. The language models of Qwen-VL differ only in their positions."""

from dataclasses import replace
from typing import Any

from tokenlane.engine.models.description import Decoder
from tokenlane.engine.models.families.llama import llama, with_windows

_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def qwen2(config: Any) -> Decoder:
    return with_windows(config)


def qwen3(config: Any) -> Decoder:
    return with_windows(config).with_mixers(qk_norms=_QK_NORMS)


def qwen2_vl(config: Any) -> Decoder:
    """Each axis of an image has a run of frequencies."""
    decoder, counts = qwen2(config), config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = [axis for axis, count in enumerate(counts) for _ in range(count)]
    return replace(decoder, rope=replace(decoder.rope, axes=axes))


def qwen3_vl(config: Any) -> Decoder:
    """The axes take turns, for as long as each has frequencies left."""
    decoder = llama(config).with_mixers(qk_norms=_QK_NORMS)
    counts = config.rope_parameters.get("mrope_section", [24, 20, 20])
    places = range(len(decoder.rope.inverse_frequencies))
    axes = [place % 3 if place < 3 * counts[place % 3] else 0 for place in places]
    return replace(decoder, rope=replace(decoder.rope, axes=axes))
