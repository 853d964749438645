"""Refuses weights that cannot fit, or the kernel would kill the process without a word."""

import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import psutil

from tokenlane.engine.weights.validation import stored_tensors
from tokenlane.engine.worker.quotas import memory_quota
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.sizes import format_size

_HALF = ("F16", "BF16", "float16", "bfloat16")  # as safetensors spells them, and as torch does


def check_memory(size: int, *, rounded: bool, quantized: bool) -> None:
    """For weights of this many bytes, before any are `rounded`. It errs toward trying."""
    if quantized:
        _require(size, "")
    elif rounded:
        _require(size // 8, "")
    else:
        _require(size, "; `weights: int8` halves them")


def check_memory_expanded(shapes: Iterable[Sequence[int]], itemsize: int) -> None:
    """For quantized weights that transformers gets in full."""
    _require(sum(map(math.prod, shapes)) * itemsize, "; outside the fast path they are unpacked")


def check_memory_in_fp32(files: Collection[Path]) -> None:
    """For a model that transformers loads on the CPU."""
    halves = sum(x.elements for file in files for x in stored_tensors(file) if x.dtype in _HALF)
    size = sum(file.stat().st_size for file in files)
    _require(size + 2 * halves, "; outside the fast path they load as 32-bit numbers")


def _require(needed: int, advice: str) -> None:
    free = min(memory_quota(), psutil.virtual_memory().available) + psutil.swap_memory().free
    if needed > free:
        raise ConfigError(
            f"its weights need at least {format_size(needed)} of memory, but {format_size(free)} "
            f"is free{advice}"
        )
