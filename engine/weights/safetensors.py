"""The weight source for safetensors files."""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import safe_open

from tokenlane.engine.weights.source import FileSource


class SafetensorsSource(FileSource):
    """Gives tensors as they are stored."""

    def __init__(self, files: Collection[Path], device: torch.device) -> None:
        self._device = device
        self.files: dict[str, Path] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)
        self.expect(self.files)
        self.size = sum(path.stat().st_size for path in files)

    def read(self, name: str) -> torch.Tensor:
        self.count_as_read(name)
        return self.stored(name).to(self._device)

    def stored(self, name: str) -> torch.Tensor:
        # Opened anew each time, or every page read so far would stay resident.
        with safe_open(self.files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor
