"""Loads a model of transformers, for what the fast path does not run."""

import re
from collections.abc import Collection
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tokenlane.engine.backends.base import Backend
from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.backends.scaling import dequantize, read_in_rows
from tokenlane.engine.local.messages import Load
from tokenlane.engine.weights.checkpoint import load_pretrained, weight_files
from tokenlane.engine.weights.memory import check_memory_expanded, check_memory_in_fp32
from tokenlane.engine.weights.quantized import Matrix
from tokenlane.engine.weights.random import model_class, random_model
from tokenlane.engine.weights.source import WeightSource

# A language model that takes no memory, for the settings that its config has.
_HOLLOW = {
    "num_hidden_layers": 0, "layer_types": [], "vocab_size": 1, "pad_token_id": None,
    "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0,
}  # fmt: skip
_NOT_VISION = re.compile(r"language_model|text_model|lm_head|audio|^mtp\.")


def load_model(
    config: Any, load: Load, backend: Backend, expanded: WeightSource | None, **options: Any
) -> Any:
    """`expanded`: quantized weights to give it in full, in place of the folder's files."""
    options |= _options(load, backend)
    if load.options.weights == "random":
        return random_model(config, backend.dtype, backend.device, **options)
    if expanded:
        return _from_source(config, expanded, expanded.names, backend, **options)
    if not isinstance(backend, GpuBackend):
        check_memory_in_fp32(weight_files(Path(load.folder)))
    return load_pretrained(model_class(config), Path(load.folder), backend.dtype, **options)


def load_vision_alone(config: Any, load: Load, backend: Backend, source: WeightSource) -> Any:
    """From the tensors that the fast path has left unread."""
    config, options = deepcopy(config), _options(load, backend)
    text = config.get_text_config()
    vars(text).update({key: value for key, value in _HOLLOW.items() if key in vars(text)})
    if hasattr(config, "audio_config"):
        config.audio_config = None
    if load.options.weights == "random":
        return random_model(config, backend.dtype, backend.device, **options)
    transformers.logging.set_verbosity_error()  # It would list the language model as missing.
    names = [name for name in source.unread if not _NOT_VISION.search(name)]
    language = ("lm_head.", "model.language_model.", "model.text_model.")
    return _from_source(config, source, names, backend, optional=language, **options)


def _options(load: Load, backend: Backend) -> dict[str, Any]:
    # Without accelerate, transformers can load only through the host's memory.
    direct = isinstance(backend, GpuBackend) and find_spec("accelerate")
    placed = {"device_map": backend.device} if direct and load.options.weights != "random" else {}
    return {"trust_remote_code": load.trust_remote_code, **placed}


def _from_source(
    config: Any, source: WeightSource, names: Collection[str], backend: Backend, **options: Any
) -> Any:
    config = deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    matrices = {name: source.read_matrix(name) for name in names}
    check_memory_expanded((x.shape for x in matrices.values()), backend.dtype.itemsize)
    weights = {name: _expand(matrices.pop(name), backend.dtype) for name in list(matrices)}
    with torch.device("meta"):  # Only a concrete class loads without a folder.
        trusted = options["trust_remote_code"]
        kind = type(model_class(config).from_config(deepcopy(config), trust_remote_code=trusted))
    return load_pretrained(kind, None, backend.dtype, config=config, state_dict=weights, **options)


def _expand(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    values = dequantize(*read_in_rows(matrix, torch.device("cpu"))).to(dtype)
    return values if matrix.order is None else values[:, matrix.order.argsort()]
