"""Chooses the weight source for a model's folder."""

from pathlib import Path
from typing import Any

import torch

from tokenlane.engine.weights.checkpoint import download_weights, fetch_weights
from tokenlane.engine.weights.gguf import is_gguf
from tokenlane.engine.weights.safetensors import SafetensorsSource
from tokenlane.engine.weights.schemes.declared import find_scheme
from tokenlane.engine.weights.schemes.source import QuantizedSource
from tokenlane.engine.weights.source import WeightSource


def open_weights(source: str, folder: Path, config: Any, device: torch.device) -> WeightSource:
    """Fetches them first. It has no names for weights that only transformers can read."""
    if is_gguf(folder):
        from tokenlane.engine.weights.gguf.source import GgufSource

        return GgufSource(folder, config, device)
    scheme = find_scheme(folder, config)
    if scheme and (files := _safetensors(download_weights(source, folder))):
        return QuantizedSource(files, device, scheme)
    return SafetensorsSource(_safetensors(fetch_weights(source, folder, config)), device)


def _safetensors(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix == ".safetensors"]
