"""Builds an engine for a model: picks the device, the kernels and the runner, sizes the cache."""

from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoConfig

from tokenlane.engine.backends.base import Backend
from tokenlane.engine.backends.native_backend import NativeBackend
from tokenlane.engine.backends.native_sampler import NativeChooser
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from tokenlane.engine.checkpoint import Checkpoint, download_weights, load_pretrained
from tokenlane.engine.core import Engine
from tokenlane.engine.drafts import Drafter
from tokenlane.engine.grammar.matching import Grammars
from tokenlane.engine.kernels.binding import Unavailable
from tokenlane.engine.messages import Load, LocalOptions, Ready
from tokenlane.engine.runners.base import Runner, Unsuited
from tokenlane.engine.runners.llama import FAMILY, LlamaRunner
from tokenlane.engine.sampler import choose_with_torch
from tokenlane.engine.scheduler import Budget, Scheduler
from tokenlane.engine.threads import cpu_quota
from tokenlane.engine.vision.encoder import VisionEncoder
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.sizes import format_size

_PROMPT_LOGIT_ROWS = 128


@torch.inference_mode()
def load_engine(load: Load, grammars: Grammars | None = None) -> tuple[Engine, Ready]:
    options, folder = load.options, Path(load.folder)
    notes: list[str] = []
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    backend = _choose_backend(options, config, notes)
    download_weights(load.source, folder)
    budget = Budget(
        tokens=options.max_batch_tokens,
        sequences=min(options.max_sequences, options.max_batch_tokens),
        logit_rows=max(options.max_sequences, _PROMPT_LOGIT_ROWS),
    )
    runner, vision = _choose_runner(config, load, backend, budget, notes)
    notes.insert(0, f"runs on {runner.description} ({backend.device}, {backend.name} kernels)")

    blocks = _count_blocks(load, runner.cache_bytes_per_token, backend.device)
    runner.allocate_cache(blocks)
    tokens = blocks * BLOCK_TOKENS
    notes.append(f"KV cache: {format_size(tokens * runner.cache_bytes_per_token)}, {tokens} tokens")
    if tokens < load.context_length:
        notes.append(
            f"the context is cut from {load.context_length} to {tokens} tokens to fit the cache; "
            "raise `kv_cache_memory` for more"
        )
    scheduler = Scheduler(
        BlockPool(blocks),
        budget,
        prefix_caching=options.prefix_caching and runner.paged,
        whole_prompts=not runner.paged,
        drafter=Drafter(lookup=options.prompt_lookup) if runner.paged else None,
        on_release=runner.release,
    )
    choose = (
        NativeChooser(backend.library) if isinstance(backend, NativeBackend) else choose_with_torch
    )
    engine = Engine(runner, scheduler, grammars, vision, choose)
    return engine, Ready(min(tokens, load.context_length), notes)


def choose_device(options: LocalOptions) -> torch.device:
    cores = torch.get_num_threads()
    torch.set_num_threads(options.threads or min(cores, cpu_quota() or cores))
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if options.device == "auto" else options.device)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"`device: {options.device}`, but torch finds {count} CUDA devices")
    return device


def _choose_backend(options: LocalOptions, config: Any, notes: list[str]) -> Backend:
    device, int8 = choose_device(options), options.weights == "int8"
    if int8 and (device.type == "cuda" or options.kernels == "torch"):
        raise ConfigError("`weights: int8` needs `device: cpu` and the native kernels")
    if device.type == "cuda":
        return TorchBackend(device, config.dtype or torch.float32)
    if options.kernels != "torch":
        try:
            return NativeBackend(int8=int8, portable=options.kernels == "portable")
        except Unavailable as reason:
            if int8:
                raise ConfigError(f"`weights: int8` needs the native kernels: {reason}") from None
            notes.append(f"falling back to torch, which is slower. No native kernels: {reason}")
    return TorchBackend(device, torch.float32)


def _choose_runner(
    config: Any, load: Load, backend: Backend, budget: Budget, notes: list[str]
) -> tuple[Runner, VisionEncoder | None]:
    folder = Path(load.folder)
    try:
        with closing(Checkpoint(folder)) as checkpoint:
            fast = LlamaRunner(config, checkpoint, backend, budget)
        return fast, _vision_alone(config, folder, backend) if load.images else None
    except Unsuited as reason:
        if config.get_text_config().model_type in FAMILY:
            notes.append(f"no fast path: {reason}")

    # Imported late: transformers' model code takes seconds, and the fast path needs none of it.
    from tokenlane.engine.backends.native_linears import use_native_linears
    from tokenlane.engine.runners.own_cache import OwnCacheRunner
    from tokenlane.engine.runners.paged import PagedRunner

    whole = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
    eager = {"text_config": "eager"} if whole else "eager"
    model = load_pretrained(kind, folder, backend.dtype, attn_implementation=eager).to(
        backend.device
    )
    if isinstance(backend, NativeBackend):
        use_native_linears(model, backend)
    try:
        if load.images and hasattr(model.model, "get_rope_index"):
            raise Unsuited("its positions in images need the fast path")
        return PagedRunner(model, backend), VisionEncoder(model) if load.images else None
    except Unsuited as reason:
        if load.images:
            raise ConfigError(f"images cannot be run exactly: {reason}") from None
        notes.append(f"no paged attention or prefix cache: {reason}")
    return OwnCacheRunner(model), None


def _vision_alone(config: Any, folder: Path, backend: Backend) -> VisionEncoder:
    """With one language layer, since the fast path has its own copy of them."""
    config = deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers = 1
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:1]
    transformers.logging.set_verbosity_error()  # It would list the other layers as unexpected.
    model = load_pretrained(
        transformers.AutoModelForImageTextToText, folder, backend.dtype, config=config
    )
    model.lm_head = None
    model.set_input_embeddings(None)
    return VisionEncoder(model.to(backend.device))


def _count_blocks(load: Load, bytes_per_token: int, device: torch.device) -> int:
    block_bytes = bytes_per_token * BLOCK_TOKENS
    memory = load.options.cache_bytes()
    if memory is None:
        if device.type == "cuda":
            memory = int(torch.cuda.mem_get_info(device)[0] * 0.8)
        else:
            two_contexts = 2 * load.context_length * bytes_per_token
            memory = min(max(two_contexts, 1 << 30), psutil.virtual_memory().total // 4)
        most_useful = load.options.max_sequences * blocks_for(load.context_length)
        memory = min(memory, most_useful * block_bytes)
    if memory < block_bytes:
        raise ConfigError(
            f"`kv_cache_memory` is {format_size(memory)}, but one block of {BLOCK_TOKENS} tokens "
            f"needs {format_size(block_bytes)}; give a size with its unit, such as `2GiB`"
        )
    return memory // block_bytes
