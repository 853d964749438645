"""One executor for all models that can share it, now and across reloads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenlane.pipeline.executor import Executor
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.served_model import ServedModel

_WEIGHTS = ("*.safetensors", "*.bin", "config.json", "tokenizer.json", "adapter_config.json")


class Executors:
    """Those of one deployment, each with all that it was made from."""

    def __init__(self, earlier: "Executors | None" = None) -> None:
        self._earlier = earlier._known if earlier else []
        self._known: list[tuple[object, Executor]] = []

    def share(self, models: Sequence[ServedModel]) -> list[Executor]:
        """For each. Entries may differ in their names, templates, chains and middleware."""
        keys = list(map(_key, models))
        for key in keys:
            if not any(key == known for known, _ in self._known):
                group = [model for model, other in zip(models, keys, strict=True) if other == key]
                self._known.append((key, self._for_group(key, group)))
        self._earlier = []  # Those that were not taken over must be freed.
        return [next(each for known, each in self._known if known == key) for key in keys]

    def _for_group(self, key: object, group: Sequence[ServedModel]) -> Executor:
        markers = frozenset[str]().union(*(model.info.markers for model in group))
        info, own = replace(group[0].info, markers=markers), group[0].executor
        for known, executor in self._earlier:
            if known == key and _knows_the_tokens(executor.model, info):
                return executor
        return own if len(group) == 1 else type(own)(own.options, info)


def _knows_the_tokens(old: ModelInfo, new: ModelInfo) -> bool:
    """An engine's grammars can write only the control tokens that it started with."""
    return new.marker_tokens.keys() <= old.marker_tokens.keys() and (
        new.end_token_ids <= old.end_token_ids
    )


def _key(model: ServedModel) -> object:
    info = model.info
    # A hub's files and a GGUF file are in folders that are named after their content.
    folders = [info.folder] * Path(info.source).is_dir() + list(
        filter(None, info.adapters.values())
    )
    files = sorted(file for each in folders for kind in _WEIGHTS for file in each.glob(kind))
    return (
        info.folder.resolve(),
        [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns)
            for file in files
            if file.exists()
        ],
        type(model.executor),
        model.executor.options,
        info.task,
        info.takes_images,
        info.trust_remote_code,
        info.context_length,
        info.adapters,
    )
