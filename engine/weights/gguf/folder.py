"""Describes a GGUF model in the files that transformers' models have, in the user's cache.

The rest of the server then needs no second way to read a model, and a file's header, which takes
seconds to read, is read once.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from platformdirs import user_cache_path

from tokenlane.engine.weights.gguf import GGUF_INDEX
from tokenlane.engine.weights.gguf.config import model_config
from tokenlane.engine.weights.gguf.header import parts_of, read_header
from tokenlane.engine.weights.gguf.names import layer_of, tensor_name
from tokenlane.engine.weights.gguf.tokenizer import build_tokenizer, end_token_ids
from tokenlane.pipeline.errors import ConfigError

_VERSION = 2  # Raise it whenever the same file would be described differently.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def described_folder(file: Path) -> Path:
    try:
        parts = parts_of(file.absolute())
        states = [(str(x), x.stat().st_size, x.stat().st_mtime_ns) for x in parts]
        key = blake2b(repr((_VERSION, states)).encode(), digest_size=16).hexdigest()
        folder = user_cache_path("tokenlane", ensure_exists=True) / f"gguf-{key}"
        if not folder.is_dir():
            with TemporaryDirectory(dir=folder.parent) as scratch:
                (draft := Path(scratch, "model")).mkdir()
                _describe(parts, draft)
                with suppress(OSError):  # Another process was first.
                    draft.rename(folder)
    except KeyError as error:
        raise ConfigError(f"cannot read `{file}`: it lacks {error}") from None
    except Exception as error:  # `tokenizers` has no exception class of its own.
        raise ConfigError(f"cannot read `{file}`: {' '.join(str(error).split())}") from None
    return folder


def _describe(parts: list[Path], folder: Path) -> None:
    metadata, tensors = read_header(parts)
    config = model_config(metadata, tensors)
    index = {
        tensor_name(name, config["model_type"]): place
        for name, place in tensors.items()
        if not config["num_hidden_layers"] <= (layer_of(name) or 0) < _all_layers(metadata)
    }
    own, sampling = _under("tokenizer.ggml.", metadata), _under("general.sampling.", metadata)
    build_tokenizer(own, metadata["general.architecture"]).save(str(folder / "tokenizer.json"))
    ids = {name: own.get(f"{key}_token_id") for name, key in _TOKENS.items()}
    wrapper = {name: own["tokens"][i] for name, i in ids.items() if i is not None}
    templates = _under("tokenizer.chat_template.", metadata)
    if default := metadata.get("tokenizer.chat_template"):
        templates["default"] = default
    if templates:
        wrapper["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    # As they were written, before they became fp32.
    defaults = {name: round(sampling[key], 6) for name, key in _SAMPLING.items() if key in sampling}
    for name, content in {
        "config.json": config,
        "tokenizer_config.json": wrapper,
        "generation_config.json": defaults | {"eos_token_id": end_token_ids(own)},
        GGUF_INDEX: index,
    }.items():
        (folder / name).write_text(json.dumps(content))


def _all_layers(metadata: Mapping[str, Any]) -> int:
    """With those for multi-token prediction, which go unused."""
    return int(metadata[f"{metadata['general.architecture']}.block_count"])


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
