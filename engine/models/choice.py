"""Loads a model into the fastest runner that is exact for it."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from tokenlane.engine.backends.base import Backend
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.local.messages import Load
from tokenlane.engine.models.base import Runner, UnsupportedModel
from tokenlane.engine.models.decoder import DecoderRunner
from tokenlane.engine.models.families import describe
from tokenlane.engine.models.pretrained import load_model, load_vision_alone
from tokenlane.engine.models.probe import overflows
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.vision.worker.encoder import VisionEncoder
from tokenlane.engine.weights.adapters import Adapter
from tokenlane.engine.weights.lookup import UnevenExperts
from tokenlane.engine.weights.memory import check_memory
from tokenlane.engine.weights.opening import open_weights
from tokenlane.engine.weights.random import RandomSource
from tokenlane.engine.weights.source import WeightSource
from tokenlane.engine.weights.validation import quantization_of, why_transformers_cannot_unpack
from tokenlane.engine.worker.notes import StartupNotes
from tokenlane.pipeline.errors import ConfigError

Chosen = tuple[Runner, VisionEncoder | None]


def choose_runner(
    config: Any, load: Load, backend: Backend, budget: Budget, notes: StartupNotes
) -> Chosen:
    source: WeightSource
    if load.options.weights == "random":
        source = RandomSource(config, backend.device)
    else:
        source = open_weights(load.source, Path(load.folder), config, backend.device)
    with closing(source):
        try:
            chosen = _on_fast_path(config, load, source, backend, budget)
        except (UnsupportedModel, UnevenExperts) as reason:
            if needy := source.needs_fast_path or (load.adapters and "an adapter"):
                raise ConfigError(f"{needy} needs the fast path: {reason}") from None
            if isinstance(backend, GpuBackend) and (kind := backend.quantization):
                raise ConfigError(
                    f"on a GPU, `weights: {kind}` needs the fast path: {reason}"
                ) from None
            notes.fall_back("fast_path", f"no fast path: {reason}")
        else:
            if load.adapters:
                notes.add(f"adapters: {', '.join(load.adapters)}")
            for line in source.notes:
                notes.add(line)
            if source.quantized and load.options.weights != "exact":
                notes.add(f"`weights: {load.options.weights}` leaves quantized tensors as they are")
            return chosen
        return _on_transformers(config, load, source, backend, notes)


def _on_fast_path(
    config: Any, load: Load, source: WeightSource, backend: Backend, budget: Budget
) -> Chosen:
    if load.trust_remote_code and getattr(config, "auto_map", None):
        raise UnsupportedModel("it brings its own code")
    decoder = describe(config.get_text_config())
    if quantization_of(config) and not source.quantized:
        raise UnsupportedModel("only transformers reads its quantization")
    if not isinstance(backend, GpuBackend):
        rounded = load.options.weights in ("int8", "int4")
        check_memory(source.size, rounded=rounded, quantized=source.quantized)
    adapters = [Adapter(name, Path(folder)) for name, folder in load.adapters.items()]
    runner = DecoderRunner(decoder, config, source, backend, budget, adapters)
    if not load.images:
        return runner, None
    tower = load_vision_alone(config, load, backend, source)
    return runner, VisionEncoder(tower.to(backend.device))


def _on_transformers(
    config: Any, load: Load, source: WeightSource, backend: Backend, notes: StartupNotes
) -> Chosen:
    # Imported late: transformers' model code takes seconds, and the fast path needs none of it.
    from tokenlane.engine.backends.cpu.linears import use_native_linears
    from tokenlane.engine.models.own_cache import OwnCacheRunner
    from tokenlane.engine.models.paged import PagedRunner

    declared = quantization_of(config)
    expands = source.quantized and (not declared or why_transformers_cannot_unpack(declared))
    if expands:
        notes.add(f"outside the fast path its quantized weights become {backend.dtype}")
    eager = {"text_config": "eager"} if hasattr(config, "vision_config") else "eager"
    model = load_model(
        config, load, backend, source if expands else None, attn_implementation=eager
    )
    model = model.to(backend.device)
    if model.dtype == torch.float16 and model._supports_sdpa and overflows(model):
        # Eager attention keeps its scores in 16 bits, where some models' do not fit.
        model.set_attn_implementation({"text_config": "sdpa"} if eager != "eager" else "sdpa")
    with ExitStack() as trials:
        if isinstance(backend, NativeBackend):
            use_native_linears(model, backend)
            trials.enter_context(backend.unrounded())  # Rounding would read as a disagreement.
        try:
            if load.images and hasattr(model.model, "get_rope_index"):
                raise UnsupportedModel("its positions in images need the fast path")
            return PagedRunner(model, backend), VisionEncoder(model) if load.images else None
        except UnsupportedModel as reason:
            if load.images:
                raise ConfigError(f"images cannot be run exactly: {reason}") from None
            notes.fall_back("paged_attention", f"no paged attention or prefix cache: {reason}")
        return OwnCacheRunner(model, notes), None
