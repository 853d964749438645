"""Fetching a model's weights, and loading them through transformers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from tokenlane.engine.weights import validation
from tokenlane.engine.weights.foreign_files import refuse_foreign_files
from tokenlane.pipeline.errors import ConfigError

_KINDS = [(name, f"{name}.index.json") for name in ("model.safetensors", "pytorch_model.bin")]


def fetch_weights(source: str, folder: Path, config: Any) -> list[Path]:
    """Into `folder`, which holds the model's other files. Refuses what transformers cannot read."""
    validation.check_quantization(folder, config)
    files = download_weights(source, folder)
    if not validation.quantization_of(config):
        validation.check_dtypes(files)
    return files


def download_weights(source: str, folder: Path) -> list[Path]:
    on_hub = not Path(source).is_dir()
    for single, index in _KINDS:
        names = _file_names(folder, single, index)
        if on_hub and not all((folder / name).is_file() for name in names):
            snapshot_download(source, revision=folder.name, allow_patterns=names)
        if (folder / names[0]).is_file():
            return [folder / name for name in names]
    refuse_foreign_files(source)
    raise ConfigError(f"`{source}` has neither safetensors nor PyTorch weights")


def weight_files(folder: Path) -> list[Path]:
    """Its safetensors files, or else its PyTorch ones, or none."""
    for single, index in _KINDS:
        files = [folder / name for name in _file_names(folder, single, index)]
        if files[0].is_file():
            return files
    return []


def load_pretrained(
    kind: Any,
    folder: Path | None,
    dtype: torch.dtype,
    *,
    optional: str | tuple[str, ...] = (),
    may_be_unused: Callable[[str], object] = lambda _: False,
    **options: Any,
) -> Any:
    """A model of transformers, which would make up missing weights and drop unknown ones."""
    model, report = kind.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **{"trust_remote_code": False} | options
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(optional)):
        raise ConfigError(
            f"it is not a whole {type(model).__name__}: its weights lack `{missing[0]}`"
        )
    unused = (name for name in report["unexpected_keys"] if not may_be_unused(name))
    validation.check_unused(unused, model.config)
    return model


def _file_names(folder: Path, single: str, index: str) -> list[str]:
    if (folder / single).is_file() or not (folder / index).is_file():
        return [single]
    return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
