"""Builds an engine for a model: picks the device, the kernels and the runner, sizes the cache."""

from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig

from tokenlane.engine.backends.base import Backend
from tokenlane.engine.backends.native_backend import NativeBackend
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from tokenlane.engine.checkpoint import Checkpoint, download_weights
from tokenlane.engine.core import Engine
from tokenlane.engine.kernels.binding import Unavailable
from tokenlane.engine.messages import Load, LocalOptions, Ready
from tokenlane.engine.runners.base import Runner, Unsuited
from tokenlane.engine.runners.llama import FAMILY, LlamaRunner
from tokenlane.engine.scheduler import Budget, Scheduler
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.sizes import format_size

_PROMPT_LOGIT_ROWS = 128


@torch.inference_mode()
def load_engine(load: Load) -> tuple[Engine, Ready]:
    options, folder = load.options, Path(load.folder)
    notes: list[str] = []
    if options.threads:
        torch.set_num_threads(options.threads)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    backend = _choose_backend(options, config, notes)
    download_weights(load.source, folder)
    budget = Budget(
        tokens=options.max_batch_tokens,
        sequences=min(options.max_sequences, options.max_batch_tokens),
        logit_rows=max(options.max_sequences, _PROMPT_LOGIT_ROWS),
    )
    runner = _choose_runner(config, folder, backend, budget, notes)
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
        on_release=runner.release,
    )
    return Engine(runner, scheduler), Ready(min(tokens, load.context_length), notes)


def _choose_backend(options: LocalOptions, config: Any, notes: list[str]) -> Backend:
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if options.device == "auto" else options.device)
    if device.type == "cuda":
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise ConfigError(f"`device: {options.device}`, but torch finds {count} CUDA devices")
        return TorchBackend(device, config.dtype or torch.float32)
    if options.kernels == "auto":
        try:
            return NativeBackend()
        except Unavailable as reason:
            notes.append(f"falling back to torch, which is slower. No native kernels: {reason}")
    return TorchBackend(device, torch.float32)


def _choose_runner(
    config: Any, folder: Path, backend: Backend, budget: Budget, notes: list[str]
) -> Runner:
    try:
        with closing(Checkpoint(folder)) as checkpoint:
            return LlamaRunner(config, checkpoint, backend, budget)
    except Unsuited as reason:
        if config.model_type in FAMILY:
            notes.append(f"no fast path: {reason}")

    # Imported late: transformers' model code takes seconds, and the fast path needs none of it.
    from transformers import AutoModelForCausalLM

    from tokenlane.engine.runners.own_cache import OwnCacheRunner
    from tokenlane.engine.runners.paged import PagedRunner

    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=backend.dtype,
        attn_implementation="eager",
        output_loading_info=True,
        trust_remote_code=False,
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers fills these with random numbers.
        raise ConfigError(f"not a whole causal language model: its weights lack `{missing[0]}`")
    model.to(backend.device)
    try:
        return PagedRunner(model, backend)
    except Unsuited as reason:
        notes.append(f"no paged attention or prefix cache: {reason}")
    return OwnCacheRunner(model)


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
