"""The weight source for quantized safetensors."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from tokenlane.engine.weights.quantized import Matrix, check_finite
from tokenlane.engine.weights.safetensors import SafetensorsSource
from tokenlane.engine.weights.schemes.declared import Scheme
from tokenlane.engine.weights.schemes.layers import PARTS, read_layer
from tokenlane.pipeline.errors import ConfigError


class QuantizedSource(SafetensorsSource):
    """Gives each layer's codes, scales and zero points as one matrix, under the name `weight`."""

    quantized = True

    def __init__(self, files: Collection[Path], device: torch.device, scheme: Scheme) -> None:
        super().__init__(files, device)
        self._scheme = scheme
        self._layers: dict[str, dict[str, str]] = {}  # the stored name of each part
        for name in self.files:
            layer, _, part = name.rpartition(".")
            if part in ("weight", "qweight", "weight_packed"):
                found = [x for x in ("weight", *PARTS) if f"{layer}.{x}" in self.files]
                self._layers[f"{layer}.weight"] = {x: f"{layer}.{x}" for x in found}
            elif part.endswith("_blocks") and (stem := name.removesuffix("_blocks")):  # of gpt-oss
                self._layers[f"{stem}.weight"] = {
                    "weight_packed": name,
                    "weight_scale": f"{stem}_scales",
                }
        parts = {part for each in self._layers.values() for part in each.values()}
        self.expect([*self._layers, *(name for name in self.files if name not in parts)])
        self.notes = [f"its {scheme.name} weights stay packed"]

    def read_matrix(self, name: str) -> Matrix:
        if name not in self._layers:
            return self.read(name)
        parts = {part: self.stored(x) for part, x in self._layers[name].items() if x in self.files}
        if list(parts) == ["weight"] and parts["weight"].itemsize > 1:
            return self.read(name)
        self.count_as_read(name)
        try:
            matrix = read_layer(parts, self._scheme)
        except (KeyError, ValueError) as error:
            reason = f"it has no `{error.args[0]}`" if isinstance(error, KeyError) else error
            raise ConfigError(f"`{name}` cannot be read as {self._scheme.name}: {reason}") from None
        return replace(matrix, read=lambda rows: check_finite(name, matrix.read(rows)))
