"""Loads a model into the fastest runner that is exact for it."""

import re
from contextlib import closing
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenlane.engine.backends.base import Backend
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.local.messages import Load
from tokenlane.engine.models.base import Runner, UnsupportedModel
from tokenlane.engine.models.decoder import DecoderRunner
from tokenlane.engine.models.families import describe
from tokenlane.engine.models.probe import overflows
from tokenlane.engine.scheduling.scheduler import Budget
from tokenlane.engine.vision.worker.encoder import VisionEncoder
from tokenlane.engine.weights.checkpoint import load_pretrained, weight_files
from tokenlane.engine.weights.gguf import is_gguf
from tokenlane.engine.weights.memory import check_memory, check_memory_in_fp32
from tokenlane.engine.weights.random import RandomSource, model_class, random_model
from tokenlane.engine.weights.safetensors import SafetensorsSource
from tokenlane.engine.weights.source import WeightSource
from tokenlane.engine.weights.validation import quantization_of
from tokenlane.engine.worker.notes import StartupNotes
from tokenlane.pipeline.errors import ConfigError

_LANGUAGE_LAYER = re.compile(r"(language_model|text_model|^model)\.(model\.)?layers\.\d")


def choose_runner(
    config: Any, load: Load, backend: Backend, budget: Budget, notes: StartupNotes
) -> tuple[Runner, VisionEncoder | None]:
    try:
        if load.trust_remote_code and getattr(config, "auto_map", None):
            raise UnsupportedModel("it brings its own code")
        decoder = describe(config.get_text_config())
        if quantization_of(config):
            raise UnsupportedModel("it is quantized")
        with closing(_open_weights(config, load, backend, notes)) as source:
            fast = DecoderRunner(decoder, config, source, backend, budget)
        return fast, _vision_alone(config, load, backend) if load.images else None
    except UnsupportedModel as reason:
        if is_gguf(Path(load.folder)):
            raise ConfigError(f"a GGUF model needs the fast path: {reason}") from None
        if isinstance(backend, GpuBackend) and (kind := backend.quantization):
            raise ConfigError(
                f"on a GPU, `weights: {kind}` needs the fast path: {reason}"
            ) from None
        notes.fall_back("fast_path", f"no fast path: {reason}")

    # Imported late: transformers' model code takes seconds, and the fast path needs none of it.
    from tokenlane.engine.backends.cpu.linears import use_native_linears
    from tokenlane.engine.models.own_cache import OwnCacheRunner
    from tokenlane.engine.models.paged import PagedRunner

    eager = {"text_config": "eager"} if hasattr(config, "vision_config") else "eager"
    model = _load_model(config, load, backend, attn_implementation=eager).to(backend.device)
    if model.dtype == torch.float16 and model._supports_sdpa and overflows(model):
        # Eager attention keeps its scores in 16 bits, where some models' do not fit.
        model.set_attn_implementation({"text_config": "sdpa"} if eager != "eager" else "sdpa")
    if isinstance(backend, NativeBackend):
        use_native_linears(model, backend)
    try:
        if load.images and hasattr(model.model, "get_rope_index"):
            raise UnsupportedModel("its positions in images need the fast path")
        return PagedRunner(model, backend), VisionEncoder(model) if load.images else None
    except UnsupportedModel as reason:
        if load.images:
            raise ConfigError(f"images cannot be run exactly: {reason}") from None
        notes.fall_back("paged_attention", f"no paged attention or prefix cache: {reason}")
    return OwnCacheRunner(model, notes), None


def _vision_alone(config: Any, load: Load, backend: Backend) -> VisionEncoder:
    """With one language layer, since the fast path has its own copy of them."""
    config = deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers = 1
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:1]
    transformers.logging.set_verbosity_error()  # It would list the other layers as unexpected.
    model = _load_model(config, load, backend, own_config=True)
    model.lm_head = None
    model.set_input_embeddings(None)
    return VisionEncoder(model.to(backend.device))


def _open_weights(config: Any, load: Load, backend: Backend, notes: StartupNotes) -> WeightSource:
    if load.options.weights == "random":
        return RandomSource(config, backend.device)
    source: WeightSource
    if is_gguf(folder := Path(load.folder)):
        from tokenlane.engine.weights.gguf.source import GgufSource

        source = GgufSource(folder, config, backend.device)
    else:
        files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
        source = SafetensorsSource(files, backend.device)
    for line in source.notes:
        notes.add(line)
    if not isinstance(backend, GpuBackend):
        check_memory(source.size, int8=load.options.weights == "int8")
    return source


def _load_model(
    config: Any, load: Load, backend: Backend, *, own_config: bool = False, **options: Any
) -> Any:
    """`own_config`: it has fewer language layers than the folder's."""
    options["trust_remote_code"] = load.trust_remote_code
    if load.options.weights == "random":
        return random_model(config, backend.dtype, backend.device, **options)
    if own_config:
        options |= {"config": config, "may_be_unused": _LANGUAGE_LAYER.search}
    elif not isinstance(backend, GpuBackend):
        check_memory_in_fp32(weight_files(Path(load.folder)))
    # Without accelerate, transformers can load only through the host's memory.
    if isinstance(backend, GpuBackend) and find_spec("accelerate"):
        options["device_map"] = backend.device
    return load_pretrained(model_class(config), Path(load.folder), backend.dtype, **options)
