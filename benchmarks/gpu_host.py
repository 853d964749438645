"""The host's part of a decoding step on a GPU, with a device that does nothing. It needs no GPU.

    python benchmarks/gpu_host.py

Sequences use top_p, all three penalties and prompt lookup, and the tokens that come back follow
Zipf's law. Triton does all that it does for a launch but the driver's call. The last line is JSON:
the mean milliseconds of a step, in the median round.
"""

import gc
import json
import random
import time
from collections.abc import Callable
from functools import partialmethod
from itertools import accumulate
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.graphs import GraphRunner
from tokenlane.engine.backends.cuda.sampler import DeviceSampler
from tokenlane.engine.backends.cuda.staging import Stager
from tokenlane.engine.scheduling.blocks import BlockPool, blocks_for
from tokenlane.engine.scheduling.costs import StepCosts
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.speculation.drafter import Drafter
from tokenlane.engine.worker.loop import Engine
from tokenlane.pipeline.executor import GenerationRequest

VOCABULARY, PROMPT, LONG_PROMPT = 128_256, 512, 120_000
ROUNDS, STEPS = 7, 48
CASES = {"1": (1, PROMPT), "64": (64, PROMPT), "256": (256, PROMPT)}
CASES |= {"64_one_long": (64, LONG_PROMPT)}
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
SAMPLING |= {"presence_penalty": 0.1, "frequency_penalty": 0.1}
ZIPF = list(accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))


def text(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(VOCABULARY), cum_weights=ZIPF, k=length)


class NullGpu(Gpu):
    """Uploads and graphs do nothing, and a download brings made-up tokens."""

    def __init__(self) -> None:
        self.device, self._taken = torch.device("cpu"), 0
        self._tokens = torch.tensor(text(random.Random(1), 1 << 18), dtype=torch.int32).numpy()
        self._pinned: set[int] = set()

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        self._pinned.add((buffer := torch.zeros(size, dtype=dtype)).data_ptr())
        return buffer

    def begin_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        if target.data_ptr() in self._pinned:
            start, self._taken = self._taken, self._taken + len(target)
            target.numpy()[:] = self._tokens.take(range(start, self._taken), mode="wrap")
        return lambda: None

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        return lambda: None


class FixedCosts(StepCosts):
    """Those of an 8B model on an H100, so that as many draft tokens are tried as there."""

    def __init__(self) -> None:
        self._floor, self._per_row = 6e-3, 2.5e-5

    def observe(self, rows: int, seconds: float) -> None:
        pass


def null_engine(sequences: int) -> Engine:
    gpu, budget = (
        NullGpu(),
        Budget(tokens=4096, sequences=sequences, logit_rows=max(sequences, 128)),
    )
    context = LONG_PROMPT + 4096
    stager = Stager(gpu, sequences, blocks_for(context), budget.tokens)
    logits = torch.empty(budget.logit_rows, VOCABULARY, dtype=torch.bfloat16)

    def forward(chunks: Any) -> Tensor:
        return logits[: len(stager.stage(chunks).logit_rows)]

    model: Any = SimpleNamespace(description="", cache_spec=None, forward=forward)
    model.run_layers = model.run_head = model.mark_rows = lambda _: logits
    scheduler = Scheduler(BlockPool(1 << 16), budget, drafter=Drafter())
    scheduler.costs = FixedCosts()
    sampler = DeviceSampler(gpu, stager.results, budget.logit_rows, VOCABULARY)
    return Engine(
        GraphRunner(model, gpu, stager, budget, context), scheduler, sampler, overlap=True
    )


def decoding(engine: Engine, sequences: int, first_prompt: int) -> Engine:
    """Brings it to where all its sequences decode."""
    rng = random.Random(0)
    for index in range(sequences):
        prompt = tuple(text(rng, PROMPT if index else first_prompt))
        engine.add(index, GenerationRequest(token_ids=prompt, max_tokens=4000, **SAMPLING))
    while len((outputs := engine.step()).steps) < sequences:
        assert not outputs.failures
    engine.step()
    return engine


def milliseconds(engine: Engine) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        assert not engine.step().failures
    return (time.perf_counter() - start) / STEPS * 1e3


def measure(make: Callable[[int], Engine]) -> None:
    engines = {name: decoding(make(case[0]), *case) for name, case in CASES.items()}
    gc.freeze()  # as the worker does
    rounds = [{name: milliseconds(x) for name, x in engines.items()} for _ in range(ROUNDS)]
    gc.unfreeze()  # Or Triton would report leaks at the end.
    print(json.dumps({name: round(median(x[name] for x in rounds), 3) for name in CASES}))


def launch_nothing() -> None:
    """From now on a launch compiles its kernel for an H100, or finds it compiled, and ends."""
    absent = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    absent.get_current_device, absent.get_current_stream = lambda: 0, lambda device: 0
    driver.set_active(absent)

    def run(kernel: Any, real: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        real(kernel, *arguments, warmup=True, **options)

    JITFunction.run = partialmethod(run, JITFunction.run)


if __name__ == "__main__":
    launch_nothing()
    with torch.inference_mode():
        measure(null_engine)
