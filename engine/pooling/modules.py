"""The modules that sentence-transformers runs after a model's transformer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from tokenlane.engine.weights.sentence_files import Module, module_settings, unsupported
from tokenlane.pipeline.errors import ConfigError

# Modules read and write tensors by name, in fp32.
Features = dict[str, Tensor]
Stage = Callable[[Features], None]

TOKENS = "token_embeddings"  # [batch, tokens, width]
POOLED = "pooled_tokens"  # [batch, tokens, 1]: ones for one run of tokens, and zeros around it
SENTENCE = "sentence_embedding"  # [batch, width]

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def _mean(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights).sum(1) / weights.sum(1)


def _places(mask: Tensor) -> Tensor:
    """From 1, and 0 outside the mask."""
    return mask * torch.ones_like(mask).cumsum(1)


_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask: x[range(len(x)), mask.argmax(1)[:, 0]],
    "max": lambda x, mask: x.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda x, mask: _mean(x, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda x, mask: _mean(x, _places(mask)),
    "lasttoken": lambda x, mask: x[range(len(x)), _places(mask).argmax(1)[:, 0]],
}
_OLDER_NAMES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}
_FLAGS = {f"pooling_mode_{_OLDER_NAMES.get(name, name)}": name for name in _POOLINGS}
_ROUTING = ("module_input_name", "module_output_name")
_SETTINGS = {
    "Pooling": (
        "pooling_mode", *_FLAGS, "include_prompt", "embedding_dimension", "word_embedding_dimension"
    ),
    "Dense": (
        "in_features", "out_features", "bias", "activation_function", "use_residual", *_ROUTING
    ),
    "LayerNorm": ("dimension",),
    "Normalize": _ROUTING,
    "Dropout": ("dropout",),
}  # fmt: skip


def fetch_module_weights(source: str, folder: Path, modules: Sequence[Module]) -> None:
    for module in () if Path(source).is_dir() else modules:
        for name in _WEIGHT_FILES:
            if module.name in ("Dense", "LayerNorm") and not _weight_file(folder / module.path):
                pattern = f"{module.path}/{name}"
                snapshot_download(source, revision=folder.name, allow_patterns=[pattern])


def load_stages(
    folder: Path, modules: Sequence[Module], result: str, device: torch.device
) -> list[Stage]:
    """From `TOKENS` and `POOLED`, they give the feature `result`."""
    stages, written = list[Stage](), {TOKENS}
    for module in modules:
        settings = module_settings(folder, module)
        if unknown := settings.keys() - _SETTINGS[module.name]:
            raise unsupported(f"setting `{min(unknown)}` of `{module.name}`")
        source = settings.get("module_input_name") or SENTENCE
        target = settings.get("module_output_name") or source
        if module.name == "Pooling":
            stages.append(pooling(settings))
        elif source not in written:
            raise unsupported(f"module `{module.name}` with no `{source}` before it")
        elif module.name != "Dropout":
            layer = _layer(module.name, settings, folder / module.path, device)
            stages.append(_routed(layer, source, target))
        written.add(target)
    if result not in written:
        raise ConfigError(f"none of its sentence-transformers modules gives `{result}`")
    return stages


def pooling(settings: dict[str, Any]) -> Stage:
    flagged = [name for flag, name in _FLAGS.items() if settings.get(flag)]
    given = settings.get("pooling_mode") or flagged or "mean"
    names = [given] if isinstance(given, str) else given
    if not _POOLINGS.keys() >= set(names):
        raise unsupported(f"pooling `{given}`")

    def pool(features: Features) -> None:
        parts = [_POOLINGS[name](features[TOKENS], features[POOLED]) for name in names]
        features[SENTENCE] = torch.cat(parts, dim=1)

    return pool


def activation(path: str) -> nn.Module:
    name = path.rpartition(".")[2]
    if path.startswith("torch.") and name in (*nn.modules.activation.__all__, "Identity"):
        try:
            found: nn.Module = getattr(nn, name)()
            return found.eval()
        except TypeError:  # It needs arguments.
            pass
    raise unsupported(f"activation `{path}`")


class _Dense(nn.Module):
    """Its attributes have the names of the saved weights."""

    def __init__(self, settings: dict[str, Any], outputs: int, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=settings.get("bias", True))
        self.activation_function = activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = (
                nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, False)
            )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


def _layer(
    name: str, settings: dict[str, Any], folder: Path, device: torch.device
) -> Callable[[Tensor], Tensor]:
    if name == "Normalize":
        return lambda x: functional.normalize(x, dim=-1)
    if (file := _weight_file(folder)) is None:
        raise ConfigError(f"its module {folder.name} has no weights")
    safe = file.suffix == ".safetensors"
    weights = load_file(file) if safe else torch.load(file, "cpu", weights_only=True)
    try:
        if name == "Dense":
            dense = _Dense(settings, *weights["linear.weight"].shape)
            dense.load_state_dict(weights)
            return dense.to(device)
        norm = nn.LayerNorm(len(weights["norm.weight"]))
        nn.ModuleDict({"norm": norm}).load_state_dict(weights)
        return norm.to(device)
    except (KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"the weights of its module {folder.name} do not fit: {cause}") from None


def _routed(layer: Callable[[Tensor], Tensor], source: str, target: str) -> Stage:
    return lambda features: features.update({target: layer(features[source])})


def _weight_file(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
