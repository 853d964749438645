"""Loads a model of transformers, for what the fast path does not run."""

import re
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

_LANGUAGE_LAYER = re.compile(r"(language_model|text_model|^model)\.(model\.)?layers\.\d")


def load_model(
    config: Any, load: Load, backend: Backend, expanded: WeightSource | None, **options: Any
) -> Any:
    """`expanded`: quantized weights to give it in full, in place of the folder's files."""
    options["trust_remote_code"] = load.trust_remote_code
    if load.options.weights == "random":
        options.pop("may_be_unused", None)
        return random_model(config, backend.dtype, backend.device, **options)
    partial, kind, folder = "may_be_unused" in options, model_class(config), Path(load.folder)
    # Without accelerate, transformers can load only through the host's memory.
    if isinstance(backend, GpuBackend) and find_spec("accelerate"):
        options["device_map"] = backend.device
    if expanded:
        config = deepcopy(config)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        names = [name for name in expanded.names if not (partial and _later_layer(name))]
        matrices = {name: expanded.read_matrix(name) for name in names}
        check_memory_expanded((x.shape for x in matrices.values()), backend.dtype.itemsize)
        weights = {name: _expand(matrices.pop(name), backend.dtype) for name in names}
        with torch.device("meta"):  # Only a concrete class loads without a folder.
            kind = type(
                kind.from_config(deepcopy(config), trust_remote_code=load.trust_remote_code)
            )
        return load_pretrained(
            kind, None, backend.dtype, config=config, state_dict=weights, **options
        )
    if partial:
        options["config"] = config
    elif not isinstance(backend, GpuBackend):
        check_memory_in_fp32(weight_files(folder))
    return load_pretrained(kind, folder, backend.dtype, **options)


def load_vision_alone(
    config: Any, load: Load, backend: Backend, expanded: WeightSource | None
) -> Any:
    """With one language layer, since the fast path has its own copy of them."""
    config = deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers = 1
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:1]
    transformers.logging.set_verbosity_error()  # It would list the other layers as unexpected.
    model = load_model(config, load, backend, expanded, may_be_unused=_LANGUAGE_LAYER.search)
    model.lm_head = None
    model.set_input_embeddings(None)
    return model


def _later_layer(name: str) -> bool:
    return bool((found := _LANGUAGE_LAYER.search(name)) and not found[0].endswith(".0"))


def _expand(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    values = dequantize(*read_in_rows(matrix, torch.device("cpu"))).to(dtype)
    return values if matrix.order is None else values[:, matrix.order.argsort()]
