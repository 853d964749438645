"""From a batch of inputs to one vector each, for the kinds of model that give one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.local.messages import Encode
from tokenlane.engine.vision.preprocessing import read_json
from tokenlane.engine.vision.worker.placed import as_tensors
from tokenlane.engine.weights.checkpoint import load_pretrained
from tokenlane.pipeline.errors import ConfigError

# From hidden states [batch, tokens, width] and a right-padded mask [batch, tokens, 1].
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask: x[:, 0],
    "max": lambda x, mask: x.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda x, mask: (x * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda x, mask: (x * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda x, mask: (
        (x * mask * mask.cumsum(1)).sum(1) / (mask * mask.cumsum(1)).sum(1)
    ),
    "lasttoken": lambda x, mask: x[range(len(x)), mask.sum((1, 2)).long() - 1],
}
_OLDER_NAMES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}


def _load(kind: Any, folder: Path, dtype: torch.dtype, **loading: Any) -> Any:
    """Such checkpoints often keep the heads of the task that they were first trained for."""
    matters = re.compile(r"(^|\.)(layers?|h|blocks?)\.\d|_scale|lora_").search
    return load_pretrained(kind, folder, dtype, may_be_unused=lambda x: not matters(x), **loading)


class Head(ABC):
    """Holds a model. Called with a batch of inputs, it gives a row for each."""

    normalizes = False
    model: Any

    @abstractmethod
    def __call__(self, items: Sequence[Encode]) -> Tensor:
        """fp32 [items, width]."""

    def _padded(self, items: Sequence[Encode], length: int = 0) -> dict[str, Tensor]:
        length = length or max(len(item.token_ids) for item in items)
        padding = getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0

        def rows(values: Sequence[Sequence[int]], filler: int) -> Tensor:
            filled = [[*row, *[filler] * (length - len(row))] for row in values]
            return torch.tensor(filled, device=self.model.device)

        inputs = {
            "input_ids": rows([item.token_ids for item in items], padding),
            "attention_mask": rows([[1] * len(item.token_ids) for item in items], 0),
        }
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = rows([item.type_ids for item in items], 0)
        return inputs


class SentenceHead(Head):
    """As the model's sentence-transformers files say. With none, the mean of the tokens."""

    def __init__(
        self, folder: Path, config: Any, dtype: torch.dtype, device: torch.device, **loading: Any
    ) -> None:
        kind = (
            transformers.AutoModelForTextEncoding
            if config.model_type in ("t5", "mt5")
            else transformers.AutoModel
        )
        self.model = _load(kind, folder, dtype, optional="pooler.", **loading).to(device)
        self._poolings, self._after = [_POOLINGS["mean"]], list[Callable[[Tensor], Tensor]]()
        modules: Any = read_json(folder / "modules.json")
        for module in modules:
            name, settings = (
                module["type"].rpartition(".")[2],
                read_json(folder / module["path"] / "config.json"),
            )
            if name == "Pooling":
                self._poolings = _read_poolings(settings)
            elif name == "Dense":
                self._after.append(_dense(folder / module["path"], settings, device))
            elif name == "Normalize":
                self._after.append(functional.normalize)
            elif name != "Transformer":
                raise ConfigError(f"its sentence-transformers module `{name}` is not supported")
        self.normalizes = self._after[-1:] == [functional.normalize]

    def __call__(self, items: Sequence[Encode]) -> Tensor:
        inputs = self._padded(items)
        hidden, mask = self.model(**inputs)[0].float(), inputs["attention_mask"][:, :, None].float()
        vectors = torch.cat([pool(hidden, mask) for pool in self._poolings], dim=1)
        for step in self._after:
            vectors = step(vectors)
        return vectors


def _read_poolings(settings: dict[str, Any]) -> list[Callable[[Tensor, Tensor], Tensor]]:
    names = settings.get("pooling_mode") or [
        name for name in _POOLINGS if settings.get(f"pooling_mode_{_OLDER_NAMES.get(name, name)}")
    ]
    names = [names] if isinstance(names, str) else names
    if not names or not _POOLINGS.keys() >= set(names):
        raise ConfigError(f"its pooling {names} is not supported")
    return [_POOLINGS[name] for name in names]


def _dense(
    folder: Path, settings: dict[str, Any], device: torch.device
) -> Callable[[Tensor], Tensor]:
    if not (folder / "model.safetensors").is_file():
        raise ConfigError(f"its module {folder.name} has no model.safetensors")
    weights = {
        name: x.to(device, torch.float32)
        for name, x in load_file(folder / "model.safetensors").items()
    }
    activation = _activation(settings.get("activation_function", "Tanh"))
    return lambda x: activation(
        functional.linear(x, weights["linear.weight"], weights.get("linear.bias"))
    )


def _activation(path: str) -> Callable[[Tensor], Tensor]:
    name = path.rpartition(".")[2]
    if name not in ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU"):
        raise ConfigError(f"its activation `{path}` is not supported")
    activation: Callable[[Tensor], Tensor] = getattr(torch.nn, name)()
    return activation


class CrossEncoderHead(Head):
    """Reads a query and a document together, and gives one score."""

    def __init__(
        self, folder: Path, config: Any, dtype: torch.dtype, device: torch.device, **loading: Any
    ) -> None:
        if config.num_labels != 1:
            raise ConfigError(f"it has {config.num_labels} labels, and reranking needs one score")
        self.model = _load(
            transformers.AutoModelForSequenceClassification, folder, dtype, **loading
        ).to(device)
        named = (
            read_json(folder / "config_sentence_transformers.json").get("activation_fn")
            or getattr(config, "sentence_transformers", {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
        )
        self._activation = _activation(named or "Sigmoid")

    def __call__(self, items: Sequence[Encode]) -> Tensor:
        return self._activation(self.model(**self._padded(items)).logits.float())


class ClassifierHead(Head):
    """Each label's probability, as transformers' pipeline gives it."""

    def __init__(
        self, folder: Path, config: Any, dtype: torch.dtype, device: torch.device, **loading: Any
    ) -> None:
        self.model = _load(
            transformers.AutoModelForSequenceClassification, folder, dtype, **loading
        ).to(device)
        self._apart = config.problem_type == "multi_label_classification" or config.num_labels == 1

    def __call__(self, items: Sequence[Encode]) -> Tensor:
        logits: Tensor = self.model(**self._padded(items)).logits.float()
        return logits.sigmoid() if self._apart else logits.softmax(1)


class TextAndImageHead(Head):
    """CLIP and SigLIP. An item with both gets the direction halfway between the two."""

    normalizes = True

    def __init__(
        self, folder: Path, config: Any, dtype: torch.dtype, device: torch.device, **loading: Any
    ) -> None:
        self.model = _load(transformers.AutoModel, folder, dtype, **loading).to(device)

    def __call__(self, items: Sequence[Encode]) -> Tensor:
        model, found = self.model, list[tuple[list[int], Any]]()
        if rows := [row for row, item in enumerate(items) if item.token_ids]:
            # SigLIP was trained on texts padded to its full length, with no mask.
            length = (
                model.config.text_config.max_position_embeddings
                if model.config.model_type == "siglip"
                else 0
            )
            inputs = self._padded([items[row] for row in rows], length)
            found.append(
                (
                    rows,
                    model.get_text_features(
                        **({"input_ids": inputs["input_ids"]} if length else inputs)
                    ),
                )
            )
        if rows := [row for row, item in enumerate(items) if item.image]:
            pixels = torch.cat([as_tensors(items[row].image)["pixel_values"] for row in rows])
            found.append(
                (rows, model.get_image_features(pixel_values=pixels.to(model.device, model.dtype)))
            )
        sums = torch.zeros(len(items), found[0][1].pooler_output.shape[1], device=model.device)
        for rows, output in found:
            sums[rows] += functional.normalize(output.pooler_output.float())
        return functional.normalize(sums)
