"""LoRA adapters as PEFT saves them."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tokenlane.engine.backends.operands import LowRank
from tokenlane.engine.weights.lookup import Stored
from tokenlane.pipeline.errors import ConfigError

_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_IN_LAYER = re.compile(r"(?:(?:model|language_model|text_model|backbone)\.)*(layers\.\d+\..+)")


class Adapter:
    """Hands its matrices out to the projections that they change. All must be taken."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        config = json.loads((folder / "adapter_config.json").read_bytes())
        halves: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self._read(folder).items():
            if not (found := _MATRIX.fullmatch(key)):
                raise self._fault(f"holds `{key}`, which is no LoRA matrix of a linear layer")
            if not tensor.isfinite().all():
                raise self._fault(f"is damaged: `{key}` is not all finite")
            halves.setdefault(found[1], {})[found[2]] = tensor.float()
        self._matrices: dict[str, LowRank] = {}
        for module, pair in halves.items():
            if len(pair) < 2 or pair["A"].shape[:1] != pair["B"].shape[1:]:
                raise self._fault(f"has no matching pair of matrices for `{module}`")
            if pair["B"].any():  # A tower that training has not reached still has its zeros.
                scale = _scale(config, module, len(pair["A"]))
                self._matrices[_within_model(module)] = LowRank(pair["A"], pair["B"] * scale)
        self._unused = set(self._matrices)

    def take(self, places: Iterable[Stored], shape: tuple[int, ...]) -> LowRank | None:
        """For the projection of this shape, which has one of these places in the adapter's base."""
        for place in places:
            if found := self._matrices.get(name := _within_model(place.name)):
                self._unused.discard(name)
                shrink, expand = found
                if place.rows is not None and len(expand) > place.rows.max():
                    expand = expand[place.rows]
                if (len(expand), shrink.shape[1]) != tuple(shape):
                    raise self._fault(f"was made for another model: `{name}` has another shape")
                return LowRank(shrink, expand)
        return None

    def check_unused(self) -> None:
        if self._unused:
            raise self._fault(
                f"changes `{min(self._unused)}`. Adapters can change only the linear layers within "
                "this language model's layers, and not its experts"
            )

    def _read(self, folder: Path) -> dict[str, Tensor]:
        try:
            if (file := folder / "adapter_model.safetensors").is_file():
                return load_file(file)
            return dict(torch.load(folder / "adapter_model.bin", "cpu", weights_only=True))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise self._fault(f"cannot be read: {error}") from None

    def _fault(self, text: str) -> ConfigError:
        return ConfigError(f"the adapter `{self.name}` {text}")


def _within_model(module: str) -> str:
    """Checkpoints and versions of transformers differ in what comes before the layers."""
    return found[1] if (found := _IN_LAYER.fullmatch(module)) else module


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha: float = next(own, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
