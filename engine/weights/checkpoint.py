"""Fetching a model's weights, and reading them a tensor at a time."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tqdm import tqdm

from tokenlane.engine.weights import validation
from tokenlane.engine.weights.foreign_files import refuse_foreign_files
from tokenlane.engine.worker.quotas import memory_quota
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.sizes import format_size

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def fetch_weights(source: str, folder: Path, config: Any) -> None:
    """Into `folder`, which holds the model's other files. Refuses those that it cannot read."""
    validation.check_quantization(folder, config)
    files = download_weights(source, folder)
    if not validation.quantization_of(config):
        validation.check_dtypes(files)


def download_weights(source: str, folder: Path) -> list[Path]:
    on_hub = not Path(source).is_dir()
    if on_hub and (folder / "modules.json").is_file():  # the extra layers of sentence-transformers
        snapshot_download(source, revision=folder.name, allow_patterns=["*Dense/*.safetensors"])
    for single, index in ((_SINGLE, _INDEX), ("pytorch_model.bin", "pytorch_model.bin.index.json")):
        names = _file_names(folder, single, index)
        if on_hub and not all((folder / name).is_file() for name in names):
            snapshot_download(source, revision=folder.name, allow_patterns=names)
        if (folder / names[0]).is_file():
            return [folder / name for name in names]
    refuse_foreign_files(source)
    raise ConfigError(f"`{source}` has neither safetensors nor PyTorch weights")


def check_memory(folder: Path, *, int8: bool) -> None:
    """Or the kernel would kill the process without a word. It errs toward trying."""
    files = _file_names(folder)
    size = sum((folder / name).stat().st_size for name in files if (folder / name).is_file())
    needed = size // 4 if int8 else size
    free = min(memory_quota(), psutil.virtual_memory().available) + psutil.swap_memory().free
    if needed > free:
        raise ConfigError(
            f"its weights need at least {format_size(needed)} of memory, but {format_size(free)} "
            "is free" + ("" if int8 else "; `weights: int8` halves them")
        )


def load_pretrained(
    kind: Any,
    folder: Path,
    dtype: torch.dtype,
    *,
    optional: str = "\0",
    may_be_unused: Callable[[str], object] = lambda _: False,
    **options: Any,
) -> Any:
    """A model of transformers, which would make up missing weights and drop unknown ones."""
    model, report = kind.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **{"trust_remote_code": False} | options
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(optional)):
        raise ConfigError(
            f"it is not a whole {type(model).__name__}: its weights lack `{missing[0]}`"
        )
    unused = (name for name in report["unexpected_keys"] if not may_be_unused(name))
    validation.check_unused(unused, model.config)
    return model


def _file_names(folder: Path, single: str = _SINGLE, index: str = _INDEX) -> list[str]:
    if (folder / single).is_file() or not (folder / index).is_file():
        return [single]
    return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))


class Checkpoint:
    """The safetensors files of a folder. Shows progress as they are read."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._device = device
        self._files: dict[str, Path] = {}
        for path in filter(Path.is_file, map(folder.joinpath, _file_names(folder))):
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.names = self._files.keys()
        self.unread = set(self.names)
        self._progress: tqdm[NoReturn] | None = None

    def read(self, *names: str) -> torch.Tensor:
        """The tensors, joined along their first dimension. May map the file: copy it to keep it."""
        if self._progress is None:
            pause = 0.1 if sys.stderr.isatty() else 10  # A log keeps every update.
            self._progress = tqdm(
                desc="Loading weights", total=len(self.names), unit=" tensors", mininterval=pause
            )
        tensors = []
        for name in names:
            if name not in self._files:
                raise ConfigError(f"the weights lack `{name}`")
            # Opened anew each time, or every page read so far would stay resident.
            with safe_open(self._files[name], "pt") as file:
                tensors.append(file.get_tensor(name).to(self._device))
        self._progress.update(len(self.unread.intersection(names)))
        self.unread.difference_update(names)
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()
