"""From a batch of inputs to one vector each, for the kinds of model that give one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from tokenlane.engine.local.messages import Encode
from tokenlane.engine.pooling.modules import (
    POOLED,
    SENTENCE,
    TOKENS,
    Features,
    activation,
    load_stages,
    pooling,
)
from tokenlane.engine.vision.worker.placed import as_tensors
from tokenlane.engine.weights.checkpoint import load_pretrained
from tokenlane.engine.weights.sentence_files import SentenceFiles, unsupported
from tokenlane.pipeline.errors import ConfigError

_ENCODERS = ("t5", "mt5", "umt5")
_WHOLE_ENCODER_DECODERS = ("bart", "mbart")  # sentence-transformers runs both of their halves.


def _load(kind: Any, folder: Path, dtype: torch.dtype, **loading: Any) -> Any:
    """Such checkpoints often keep the heads of the task that they were first trained for."""
    matters = re.compile(r"(^|\.)(layers?|h|blocks?)\.\d|_scale|lora_").search
    return load_pretrained(kind, folder, dtype, may_be_unused=lambda x: not matters(x), **loading)


class Head(ABC):
    """Holds a model. Called with a batch of inputs, it gives a row for each."""

    normalizes = False
    width: int | None = None  # to which its rows are to be cut, with no new normalizing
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
    """As the model's sentence-transformers files say, or as that library does with none."""

    result = SENTENCE

    def __init__(
        self,
        folder: Path,
        config: Any,
        files: SentenceFiles,
        dtype: torch.dtype,
        device: torch.device,
        **loading: Any,
    ) -> None:
        if files.modules:
            self._stages = load_stages(folder, files.modules, self.result, device)
        else:
            causal = (config.architectures or [""])[0].endswith("ForCausalLM")
            mode = "lasttoken" if causal and getattr(config, "is_causal", True) else "mean"
            self._stages = [pooling({"pooling_mode": mode})]
        kind: Any = transformers.AutoModel
        if config.model_type in _ENCODERS:
            kind = transformers.AutoModelForTextEncoding
        elif config.is_encoder_decoder and config.model_type not in _WHOLE_ENCODER_DECODERS:
            raise ConfigError(
                f"embedding with the encoder of `{config.model_type}` is not supported"
            )
        self.model = _load(kind, folder, dtype, optional="pooler.", **loading).to(device)
        names = [module.name for module in files.modules if module.name != "Dropout"]
        self.normalizes = names[-1:] == ["Normalize"]

    def __call__(self, items: Sequence[Encode]) -> Tensor:
        inputs = self._padded(items)
        pooled = inputs["attention_mask"][:, :, None].float()
        for row, item in enumerate(items):
            if item.unpooled_tokens:  # A short text may have merged into its prompt's last token.
                pooled[row, : min(item.unpooled_tokens, len(item.token_ids) - 1)] = 0
        features: Features = {TOKENS: self.model(**inputs)[0].float(), POOLED: pooled}
        for stage in self._stages:
            stage(features)
        return features[self.result]


class PooledScoreHead(SentenceHead):
    """A cross-encoder whose score comes from modules, and not from a head of its transformer."""

    result = "scores"

    def __init__(
        self, folder: Path, config: Any, files: SentenceFiles, *placing: Any, **loading: Any
    ) -> None:
        super().__init__(folder, config, files, *placing, **loading)
        self._activation = _score_activation(config, files)

    def __call__(self, items: Sequence[Encode]) -> Tensor:
        if (scores := super().__call__(items)).shape[1] != 1:
            raise ConfigError(f"it has {scores.shape[1]} labels, and reranking needs one score")
        activated: Tensor = self._activation(scores)
        return activated


def _score_activation(config: Any, files: SentenceFiles) -> torch.nn.Module:
    return activation(
        files.activation
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )


class CrossEncoderHead(Head):
    """Reads a query and a document together, and gives one score."""

    def __init__(
        self,
        folder: Path,
        config: Any,
        files: SentenceFiles,
        dtype: torch.dtype,
        device: torch.device,
        **loading: Any,
    ) -> None:
        if config.num_labels != 1:
            raise ConfigError(f"it has {config.num_labels} labels, and reranking needs one score")
        self.model = _load(
            transformers.AutoModelForSequenceClassification, folder, dtype, **loading
        ).to(device)
        self._activation = _score_activation(config, files)

    def __call__(self, items: Sequence[Encode]) -> Tensor:
        scores: Tensor = self._activation(self.model(**self._padded(items)).logits.float())
        return scores


class ClassifierHead(Head):
    """Each label's probability, as transformers' pipeline gives it."""

    def __init__(
        self,
        folder: Path,
        config: Any,
        files: SentenceFiles,
        dtype: torch.dtype,
        device: torch.device,
        **loading: Any,
    ) -> None:
        if files.modules:
            raise unsupported(f"module `{files.modules[0].name}` in a classifier")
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
        self,
        folder: Path,
        config: Any,
        files: SentenceFiles,
        dtype: torch.dtype,
        device: torch.device,
        **loading: Any,
    ) -> None:
        if others := [module.name for module in files.modules if module.name != "Normalize"]:
            raise unsupported(f"module `{others[0]}` after `{config.model_type}`")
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
