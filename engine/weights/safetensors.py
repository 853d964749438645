"""The weight source for safetensors files."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import torch
from safetensors import safe_open
from tqdm import tqdm

from tokenlane.engine.weights.source import WeightSource
from tokenlane.pipeline.errors import ConfigError


class SafetensorsSource(WeightSource):
    """Shows progress as tensors are read."""

    def __init__(self, files: Iterable[Path], device: torch.device) -> None:
        self._device = device
        self._files: dict[str, Path] = {}
        for path in files:
            self.size += path.stat().st_size
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.names = self._files.keys()
        self.unread: set[str] = set(self.names)
        self._progress: tqdm[NoReturn] | None = None

    def read(self, name: str) -> torch.Tensor:
        if self._progress is None:
            pause = 0.1 if sys.stderr.isatty() else 10  # A log keeps every update.
            self._progress = tqdm(
                desc="Loading weights", total=len(self.names), unit=" tensors", mininterval=pause
            )
        if name not in self._files:
            raise ConfigError(f"the weights lack `{name}`")
        self._progress.update(name in self.unread)
        self.unread.discard(name)
        # Opened anew each time, or every page read so far would stay resident.
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor.to(self._device)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()
