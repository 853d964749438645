"""The start-up trial that compares a runner with the model's own plain forward pass."""

import random
from typing import Any

import torch
from torch import Tensor

PROBE_TOKENS = 24


def probe_tokens(config: Any, seed: int = 0) -> list[int]:
    """From the middle of the vocabulary, away from tokens with a meaning of their own."""
    ordinary = range(config.vocab_size // 4, config.vocab_size // 2)
    return random.Random(seed).choices(ordinary, k=PROBE_TOKENS)


def overflows(model: Any) -> bool:
    tokens = torch.tensor([probe_tokens(model.config.get_text_config())], device=model.device)
    return not model(input_ids=tokens).logits.isfinite().all()


def agree(logits: Tensor, reference: Tensor, dtype: torch.dtype) -> bool:
    """Within rounding, measured against the spread of the logits so that any scale works."""
    ours, theirs = (x.float() - x.float().mean(-1, keepdim=True) for x in (logits, reference))
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    # Rounding may flip the choice of an expert for a token or two.
    return bool(errors.quantile(0.75) <= (0.01 if dtype == torch.float32 else 0.1))
