"""`weights: random`: a model made from its config alone, for benchmarks."""

from copy import deepcopy
from typing import Any
from zlib import crc32

import torch
import transformers

from tokenlane.engine.weights.source import WeightSource

_SPREAD = 0.02


def model_class(config: Any) -> Any:
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(config: Any, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    torch.manual_seed(0)
    with device:
        made = model_class(config).from_config(
            deepcopy(config), dtype=dtype, **{"trust_remote_code": False} | options
        )
    return made.eval()


class RandomSource(WeightSource):
    """Makes each tensor on the device when it is read, the same one every time."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self._dtype, self._device = config.dtype or torch.float32, device
        outline = random_model(config, self._dtype, torch.device("meta"))
        self._shapes = {name: parameter.shape for name, parameter in outline.named_parameters()}
        stored = outline.state_dict()
        self._shapes |= {name: x.shape for name, x in outline.named_buffers() if name in stored}
        self.names = self._shapes.keys()

    def read(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self._shapes[name], dtype=self._dtype, device=self._device)
        generator = torch.Generator(self._device).manual_seed(crc32(name.encode()))
        return tensor.normal_(
            float(name.endswith(("norm.weight", "scalar", "scale"))), _SPREAD, generator=generator
        )
