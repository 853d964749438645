"""Builds an engine for a model: picks the device, the kernels and the runner, sizes the cache."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig

from tokenlane.engine.backends.base import Backend
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.cpu.kernels.binding import Unavailable
from tokenlane.engine.backends.cpu.sampler import NativeChooser
from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.startup import warm_up, with_graphs
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.local.messages import Load, LocalOptions, Ready
from tokenlane.engine.models.base import Runner
from tokenlane.engine.models.cache_spec import Capacity
from tokenlane.engine.models.choice import choose_runner
from tokenlane.engine.sampling.sampler import HostSampler, Sampler
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, BlockPool
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.states import StateSlots
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.scheduling.windows import WindowBlocks
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.engine.vision.families import family_of
from tokenlane.engine.worker.cache_size import describe_capacity, plan_capacity
from tokenlane.engine.worker.loop import Engine
from tokenlane.engine.worker.notes import StartupNotes, summary
from tokenlane.engine.worker.quotas import cpu_quota
from tokenlane.pipeline.errors import ConfigError

if TYPE_CHECKING:
    from tokenlane.engine.grammar.worker.matching import Grammars

_PROMPT_LOGIT_ROWS = 128
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 4096


@torch.inference_mode()
def load_engine(
    load: Load, grammars: "Grammars | None" = None, gpu: Gpu | None = None
) -> tuple[Engine, Ready]:
    """A `gpu` takes the place of the device in the options."""
    try:
        if gpu is None and (device := choose_device(load.options)).type == "cuda":
            gpu = Gpu(device)
        return _load_engine(load, grammars, gpu)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "the GPU has too little memory for the weights, one step and the KV cache; a lower "
            f"`max_batch_tokens` or `memory_fraction` may help ({summary(error)})"
        ) from None


def _load_engine(load: Load, grammars: "Grammars | None", gpu: Gpu | None) -> tuple[Engine, Ready]:
    options, folder = load.options, Path(load.folder)
    notes = StartupNotes()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=load.trust_remote_code)
    backend = _choose_backend(options, config, gpu, notes)
    if options.weights == "random":
        notes.add("the weights are random, so the output means nothing")
    step_tokens = options.max_batch_tokens or (_GPU_BATCH_TOKENS if gpu else _CPU_BATCH_TOKENS)
    budget = Budget(
        tokens=step_tokens,
        sequences=min(options.max_sequences, step_tokens),
        logit_rows=max(options.max_sequences, _PROMPT_LOGIT_ROWS),
        stretch=family_of(config).joined_tokens(config) if load.images else 0,
    )
    if isinstance(backend, GpuBackend) and options.kernels == "auto":
        backend.use_triton(budget, load.context_length)
    runner, vision = choose_runner(config, load, backend, budget, notes)
    spare: int | None = None
    sampler: Sampler = HostSampler()
    if isinstance(backend, GpuBackend):
        sampler, spare = warm_up(runner, backend, budget, load.context_length)
    elif isinstance(backend, NativeBackend):
        sampler = HostSampler(NativeChooser(backend.library))
    notes.lines.insert(
        0, f"runs on {runner.description} ({backend.device}, {backend.name} kernels)"
    )

    cache = runner.cache_spec
    capacity = plan_capacity(load, cache, budget.rows, spare)
    if isinstance(backend, GpuBackend) and backend.stager:
        backend.stager.windowed = capacity.window_blocks > 0
    runner.allocate_cache(capacity)
    notes.lines += describe_capacity(cache, capacity)
    if cache.bytes_per_sequence and options.prompt_lookup:
        notes.add("no speculative decoding: a recurrent state cannot forget a rejected draft")
    tokens = capacity.blocks * BLOCK_TOKENS
    if tokens < load.context_length:
        notes.add(
            f"the context is cut from {load.context_length} to {tokens} tokens to fit the cache; "
            "raise `kv_cache_memory` for more"
        )
    scheduler = _scheduler(load, runner, capacity, budget)
    context_length = min(tokens, load.context_length)
    if isinstance(backend, GpuBackend):
        runner = with_graphs(runner, backend, budget, context_length, notes)
        overlap, check = cache.overlaps and backend.stager is not None, backend.gpu.synchronize
        engine = Engine(
            runner, scheduler, sampler, grammars, vision, overlap=overlap, check_device=check
        )
    else:
        engine = Engine(runner, scheduler, sampler, grammars, vision)
    return engine, Ready(context_length, notes.lines, fallbacks=tuple(notes.fallbacks))


def _scheduler(load: Load, runner: Runner, capacity: Capacity, budget: Budget) -> Scheduler:
    cache, options = runner.cache_spec, load.options
    windows = WindowBlocks(BlockPool(capacity.window_blocks), cache.window, budget.rows)
    turn_ends = load.vocabulary.end_ids if load.vocabulary else ()
    states = StateSlots(BlockPool(capacity.states), runner.copy_state, turn_ends, budget.tokens)
    return Scheduler(
        BlockPool(capacity.blocks),
        budget,
        prefix_caching=options.prefix_caching and cache.shares_prefixes,
        whole_prompts=not cache.chunks_prompts,
        drafter=Drafter(lookup=options.prompt_lookup) if cache.rolls_back else None,
        on_release=runner.release,
        windows=windows if capacity.window_blocks else None,
        states=states if cache.bytes_per_sequence else None,
        switch_length=cache.switch_length,
    )


def choose_dtype(options: LocalOptions, config: Any, *, on_gpu: bool) -> torch.dtype:
    """Of the activations between operations."""
    if not on_gpu and options.dtype not in ("auto", "float32"):
        raise ConfigError(
            f"`dtype: {options.dtype}` needs a GPU: the CPU takes `auto` or `float32`"
        )
    own = (on_gpu and config.dtype) or torch.float32
    return own if options.dtype == "auto" else getattr(torch, options.dtype)


def choose_device(options: LocalOptions) -> torch.device:
    cores = torch.get_num_threads()
    torch.set_num_threads(options.threads or min(cores, cpu_quota() or cores))
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if options.device == "auto" else options.device)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"`device: {options.device}`, but torch finds {count} CUDA devices")
    return device


def _choose_backend(
    options: LocalOptions, config: Any, gpu: Gpu | None, notes: StartupNotes
) -> Backend:
    dtype, kernels = choose_dtype(options, config, on_gpu=bool(gpu)), options.kernels
    kind = None if options.weights in ("exact", "random") else options.weights
    if gpu:
        if kernels not in ("auto", "torch"):
            raise ConfigError(f"`kernels: {kernels}` needs `device: cpu`")
        return GpuBackend(gpu, dtype, notes, kind)
    if kind == "fp8":
        raise ConfigError("`weights: fp8` needs a GPU; the CPU has `int8` and `int4`")
    if kind and kernels == "torch":
        raise ConfigError(f"on the CPU, `weights: {kind}` needs the native kernels")
    if kernels != "torch":
        try:
            build = None if kernels == "auto" else kernels
            return NativeBackend(build, kind, narrow=options.dtype == "auto")
        except Unavailable as reason:
            if kind:
                raise ConfigError(f"`weights: {kind}` needs the native kernels: {reason}") from None
            line = f"falling back to torch, which is slower. No native kernels: {reason}"
            notes.fall_back("kernels", line)
    return TorchBackend(torch.device("cpu"), torch.float32)
