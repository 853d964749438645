"""The weight source for GGUF files."""

import math
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
import torch

from tokenlane.engine.weights.gguf import GGUF_INDEX
from tokenlane.engine.weights.gguf.config import INTERLEAVED
from tokenlane.engine.weights.gguf.header import TensorPlace
from tokenlane.engine.weights.source import WeightSource
from tokenlane.pipeline.errors import ConfigError

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_UNPACKED_AT_ONCE = 1 << 22  # weights, which bounds the memory that their fp32 values take


class GgufSource(WeightSource):
    """Gives quantized tensors as fp16, and undoes what llama.cpp's converter has rearranged."""

    def __init__(self, folder: Path, config: Any, device: torch.device) -> None:
        index = (folder / GGUF_INDEX).read_bytes()
        self._places = msgspec.json.decode(index, type=dict[str, TensorPlace])
        self._config, self._device = config, device
        self.names = self._places.keys()
        self.unread: set[str] = set(self.names)
        self.converted = sorted({place.kind for place in self._places.values()} - _PLAIN.keys())
        self.size = sum(
            math.prod(x.shape) * _PLAIN.get(x.kind, torch.half).itemsize
            for x in self._places.values()
        )

    def read(self, name: str) -> torch.Tensor:
        if name not in self._places:
            raise ConfigError(f"the weights lack `{name}`")
        self.unread.discard(name)
        tensor = _load(name, self._places[name])
        if self._config.model_type in INTERLEAVED and name.split(".")[-2] in ("q_proj", "k_proj"):
            pairs = tensor.unflatten(0, (-1, self._config.head_dim // 2, 2))
            tensor = pairs.transpose(1, 2).flatten(0, 2)
        return tensor.to(self._device)


def _load(name: str, place: TensorPlace) -> torch.Tensor:
    kind = gguf.GGMLQuantizationType[place.kind]
    shape = gguf.quant_shape_to_byte_shape(place.shape, kind)
    stored = np.fromfile(place.file, np.uint8, math.prod(shape), offset=place.offset).reshape(shape)
    if place.kind in _PLAIN:
        return torch.from_numpy(stored).view(_PLAIN[place.kind])
    rows = stored.reshape(-1, shape[-1])
    values = torch.empty(len(rows), place.shape[-1], dtype=torch.half)
    step = max(_UNPACKED_AT_ONCE // place.shape[-1], 1)
    for start in range(0, len(rows), step):
        try:
            unpacked = gguf.dequantize(rows[start : start + step], kind)
        except NotImplementedError:
            raise ConfigError(f"`{name}` has the type {place.kind}, which cannot be read") from None
        values[start : start + step] = torch.from_numpy(unpacked)
        if not values[start : start + step].isfinite().all():
            raise ConfigError(f"`{name}` is damaged: its values are not all finite in fp16")
    return values.view(place.shape)
