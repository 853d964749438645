"""What llama.cpp's converter does to tensors, so that it can be undone."""

from typing import Any

import torch
from torch import Tensor

# llama.cpp rotates neighbouring dimensions in these, so its converter interleaves a head's halves.
_INTERLEAVED = (
    "granite", "granitemoe", "granitemoehybrid", "granitemoeshared", "llama", "mixtral",
    "nemotron_h", "smollm3",
)  # fmt: skip
# It has the first value head of each key head come first, then the second ones, and so on.
_TILED = ("qwen3_5_text", "qwen3_5_moe_text")
_ONE_ADDED = ("gemma3_text", "qwen3_next", *_TILED)  # to their norms


def original_values(name: str, stored: Tensor, config: Any) -> Tensor:
    if name.endswith("A_log"):
        return (-stored.float()).log()
    if name.endswith("shared_expert_gate.weight"):
        return stored.view(1, -1)
    plain_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return stored.float() - 1 if plain_norm and config.model_type in _ONE_ADDED else stored


def row_order(name: str, rows: int, config: Any) -> Tensor | None:
    """The stored row for each of transformers'."""
    module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if config.model_type in _INTERLEAVED and module in ("q_proj", "k_proj"):
        return torch.arange(rows).view(-1, config.head_dim // 2, 2).mT.flatten()
    if not _is_tiled(name, config):
        return None
    heads, values = _untiled(config, 1), _untiled(config, config.linear_value_head_dim)
    keys = torch.arange(2 * config.linear_num_key_heads * config.linear_key_head_dim)
    parts = {
        **dict.fromkeys(("in_proj_qkv", "conv1d"), (keys, values)),
        **dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), (heads,)),
        "in_proj_z": (values,),
        "in_proj_qkv_z": (keys, values, values),
        "in_proj_b_a": (heads, heads),
    }
    order = torch.empty(0, dtype=torch.int64)
    for part in parts.get(module, ()):
        order = torch.cat((order, part + len(order)))
    return order if len(order) else None


def column_order(name: str, config: Any) -> Tensor | None:
    """Transformers' input for each stored column."""
    if name.endswith("out_proj.weight") and _is_tiled(name, config):
        return _untiled(config, config.linear_value_head_dim).argsort()
    return None


def _is_tiled(name: str, config: Any) -> bool:
    in_delta_net = config.model_type in _TILED and "linear_attn" in name
    return in_delta_net and config.linear_num_key_heads != config.linear_num_value_heads


def _untiled(config: Any, size: int) -> Tensor:
    places = torch.arange(config.linear_num_value_heads * size)
    return places.view(-1, config.linear_num_key_heads, size).transpose(0, 1).flatten()
