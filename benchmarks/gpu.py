"""The engine on a GPU against the device's own limits and against transformers, in one run.

    python benchmarks/gpu.py [FOLDER] [--no-peer] [--rehearse]

The model has random weights in the shape of FOLDER's config.json, or else of Llama-3-8B. Nothing
is downloaded. The engine runs in this process, so HTTP and the chains are not measured.
"""

import argparse
import gc
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from gpu_workloads import LLAMA_3_8B, USUAL_SAMPLING, Sizes, prompts, schema_matchers, typical

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.local.messages import Load, LocalOptions
from tokenlane.engine.weights.random import random_model
from tokenlane.engine.worker.loader import load_engine
from tokenlane.engine.worker.loop import Engine
from tokenlane.pipeline.executor import GenerationRequest

PEER_SECONDS = 240
TINY = {"vocab_size": 211, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TINY_SIZES = Sizes(2, 3, 3, 4, long_prompt=20, rounds=1, copied_bytes=1024, matrix=32)

say = partial(print, flush=True)


def limits(device: torch.device, dtype: torch.dtype, sizes: Sizes) -> tuple[float, float]:
    """Bytes read and written per second in a copy, and operations per second in a product."""

    def per_second(work: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(10):
            work()
        torch.get_device_module(device).synchronize()
        return 10 / (time.perf_counter() - start)

    source, target = torch.ones(2, sizes.copied_bytes // 4, device=device)
    a, b = torch.randn(2, sizes.matrix, sizes.matrix, dtype=dtype, device=device)
    copies = typical(lambda: per_second(lambda: target.copy_(source)), sizes.rounds)
    products = typical(lambda: per_second(lambda: a @ b.T), sizes.rounds)
    return copies * 2 * sizes.copied_bytes, products * 2 * sizes.matrix**3


def peer_rate(config: Any, device: torch.device, sizes: Sizes) -> float:
    """Tokens per second in transformers' continuous batching, with its start-up left out."""
    model = random_model(config, config.dtype, device)
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    # Twice the cache that it needs, and steps as large as ours. All else is its own choice.
    blocks = 2 * sizes.streams * -(-(sizes.prompt + sizes.reply) // 256) + 8
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=blocks, max_batch_tokens=sizes.long_prompt
    )
    with model.continuous_batching_context_manager(
        generation_config=greedy, continuous_batching_config=batching
    ) as manager:

        def rate() -> float:
            inputs = prompts(config, sizes.streams, sizes.prompt)
            start, tokens = time.perf_counter(), 0
            manager.add_requests(inputs, max_new_tokens=sizes.reply)
            for _ in inputs:
                if (result := manager.get_result(timeout=PEER_SECONDS)) is None or result.error:
                    raise RuntimeError(result.error if result else "it gave no result")
                tokens += len(result.generated_tokens)
            return tokens / (time.perf_counter() - start)

        return typical(rate, sizes.rounds)


class Workloads:
    """Each gives tokens per second, as the median of its rounds."""

    def __init__(self, engine: Engine, config: Any, sizes: Sizes, **sampling: Any) -> None:
        self._engine, self._config, self._sizes, self._sampling = engine, config, sizes, sampling

    def decoding(self) -> float:
        def rate() -> float:
            times = self._arrivals(1, self._sizes.prompt, self._sizes.reply)
            return (len(times) - 1) / (times[-1] - times[0])

        return typical(rate, self._sizes.rounds)

    def prefill(self) -> float:
        length = self._sizes.long_prompt
        return typical(lambda: length / self._arrivals(1, length, 1)[0], self._sizes.rounds)

    def streams(self, count: int, matcher: Any = None) -> float:
        def rate() -> float:
            times = self._arrivals(count, self._sizes.prompt, self._sizes.reply, matcher)
            return len(times) / times[-1]

        return typical(rate, self._sizes.rounds)

    def overlap(self) -> str:
        """Since it was last asked."""
        statistics = self._engine.take_statistics()
        return f"{statistics.overlapped_steps / statistics.steps:.0%} of steps overlapped"

    def _arrivals(self, count: int, length: int, reply: int, matcher: Any = None) -> list[float]:
        """The seconds from the start to each token."""
        inputs, engine = prompts(self._config, count, length), self._engine
        start, times = time.perf_counter(), []
        for index, ids in enumerate(inputs):
            request = GenerationRequest(token_ids=tuple(ids), max_tokens=reply, **self._sampling)
            engine.add(index, request, matcher and matcher())
        while engine.busy:
            outputs = engine.step()
            if outputs.failures:
                raise RuntimeError(outputs.failures[0][1])
            now = time.perf_counter() - start
            times += [now for _, step in outputs.steps for _ in step.tokens]
        return times


def report(name: str, rate: float, against: str, other: float) -> None:
    say(f"{name}: {rate:.1f} tokens/s, {rate / other:.3f} of {against}.")


def start(folder: str, sizes: Sizes, **options: Any) -> Engine:
    release_memory()
    settings = LocalOptions(weights="random", max_sequences=sizes.many_streams, **options)
    context = max(sizes.long_prompt + 1, sizes.prompt + sizes.reply)
    began = time.perf_counter()
    engine, ready = load_engine(
        Load(source=folder, folder=folder, context_length=context, options=settings)
    )
    say(f"Loaded in {time.perf_counter() - began:.0f} s: {'; '.join(ready.notes)}")
    gc.freeze()  # as the worker does
    return engine


def release_memory() -> None:
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


def run_greedy(folder: str, config: Any, device: torch.device, sizes: Sizes) -> dict[str, float]:
    bandwidth, peak = limits(device, config.dtype, sizes)
    say(f"Copy: {bandwidth / 1e9:.0f} GB/s. Matrix product: {peak / 1e12:.1f} TFLOP/s.")
    # Random weights soon repeat themselves, which prompt lookup would turn into speed.
    engine = start(folder, sizes, prompt_lookup=False)
    work = Workloads(engine, config, sizes, temperature=0)
    outline = random_model(config, config.dtype, torch.device("meta"))
    layers = sum(parameter.numel() for parameter in outline.model.layers.parameters())
    read = (layers + outline.lm_head.weight.numel()) * config.dtype.itemsize
    read += engine.runner.cache_spec.bytes_per_token * (sizes.prompt + sizes.reply // 2)
    report("Decode", one := work.decoding(), "the memory's limit", bandwidth / read)
    width = outline.model.layers[0].self_attn.q_proj.out_features
    operations = 2 * layers + 2 * width * sizes.long_prompt * config.num_hidden_layers  # a token
    report("Prefill", work.prefill(), "the products' peak", peak / operations)
    work.overlap()
    rates = {"Decode": one}
    for count in (sizes.streams, sizes.many_streams):
        rates[f"{count} streams"] = rate = work.streams(count)
        say(f"{count} streams: {rate:.1f} tokens/s, {work.overlap()}.")
    bound = work.streams(sizes.streams, schema_matchers(config.vocab_size))
    free = rates[f"{sizes.streams} streams"]
    report("With a schema", bound, f"the free rate, {work.overlap()}", free)
    return rates


def run_defaults(folder: str, config: Any, sizes: Sizes, greedy: dict[str, float]) -> None:
    work = Workloads(start(folder, sizes), config, sizes, **USUAL_SAMPLING)
    report("Decode with top_p and lookup", work.decoding(), "greedy", greedy["Decode"])
    for count in (sizes.streams, sizes.many_streams):
        rate, name = work.streams(count), f"{count} streams"
        report(f"{name} with top_p and lookup", rate, f"greedy, {work.overlap()}", greedy[name])


def run(folder: str, device: torch.device, sizes: Sizes, *, peer: bool) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    config.dtype = config.dtype or torch.float32
    greedy = run_greedy(folder, config, device, sizes)
    run_defaults(folder, config, sizes, greedy)
    release_memory()
    if peer:  # Last, and in a process of its own that can be stopped, since it may take long.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            theirs = pool.apply_async(peer_rate, (config, device, sizes)).get(PEER_SECONDS)
        name = f"{sizes.streams} streams"
        report(name, greedy[name], f"transformers' {theirs:.1f}", theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on any device")
    arguments = parser.parse_args()
    if not ((cuda := torch.cuda.is_available()) or arguments.rehearse):
        sys.exit("torch finds no CUDA device.")
    device = Gpu(torch.device("cuda")).device if cuda else torch.device("cpu")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    say(f"{torch.cuda.get_device_name() if cuda else 'CPU'}, {versions}")
    shape, sizes = (LLAMA_3_8B | TINY, TINY_SIZES) if arguments.rehearse else (LLAMA_3_8B, Sizes())
    with tempfile.TemporaryDirectory() as scratch:
        transformers.LlamaConfig(**shape).save_pretrained(scratch)
        run(arguments.folder or scratch, device, sizes, peer=not arguments.no_peer)


if __name__ == "__main__":
    main()
