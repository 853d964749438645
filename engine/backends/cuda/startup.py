"""Readies a loaded model for a GPU: the warm-up, the memory that is left, and the graphs."""

import torch

from tokenlane.engine.backends.cuda.backend import GpuBackend, summary
from tokenlane.engine.backends.cuda.graphs import GraphRunner
from tokenlane.engine.backends.cuda.sampler import DeviceSampler
from tokenlane.engine.models.base import Runner
from tokenlane.engine.models.llama import LlamaRunner
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.scheduler import Budget
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import Turn
from tokenlane.pipeline.executor import GenerationRequest

# Sampling with the settings that take the most memory.
_HUNGRIEST = GenerationRequest(token_ids=(0,), max_tokens=1, top_p=0.9, logprobs=1)


def warm_up(runner: Runner, backend: GpuBackend, budget: Budget, context_length: int) -> int:
    """Compiles the kernels on the largest step. Returns the bytes that such a step leaves free."""

    def largest_step() -> None:
        runner.allocate_cache(1)  # Every chunk shares the one block, since no result is used.
        chunks = _largest_step(budget, context_length) if runner.paged else [_chunk(1, 1)]
        logits = runner.forward(chunks)[:1].repeat(budget.logit_rows, 1)
        runner.release(0)
        turns = [Turn(Sequence(0, _HUNGRIEST), row, ()) for row in range(len(logits))]
        DeviceSampler(backend.gpu).begin(logits, turns).tokens()

    try:
        return backend.gpu.memory_to_spare(largest_step)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or not backend.triton:
            raise
        backend.fall_back(error)
    return backend.gpu.memory_to_spare(largest_step)


def with_graphs(
    runner: Runner, backend: GpuBackend, budget: Budget, context_length: int, notes: list[str]
) -> Runner:
    """The cache must be allocated. Torch's attention has shapes that no graph could follow."""
    if not (isinstance(runner, LlamaRunner) and backend.triton):
        return runner
    try:
        graphs = GraphRunner(runner, backend, budget, context_length)
    except Exception as error:
        backend.gpu.synchronize()  # After a fault in a kernel nothing can run, and this raises.
        notes.append(f"decoding without CUDA graphs, which is slower: {summary(error)}")
        return runner
    notes.append(f"CUDA graphs for steps of up to {graphs.most_rows} tokens")
    return graphs


def _largest_step(budget: Budget, context_length: int) -> list[Chunk]:
    """One token that decodes, and prompts for the rest."""
    chunks, tokens, logit_rows = [_chunk(1, 1)], budget.tokens - 1, budget.logit_rows - 1
    while length := min(tokens, context_length):
        chunks.append(_chunk(length, min(length, logit_rows)))
        tokens, logit_rows = tokens - length, logit_rows - chunks[-1].logit_rows
    return chunks


def _chunk(length: int, logit_rows: int) -> Chunk:
    return Chunk(0, [0] * length, 0, length, [0] * blocks_for(length), logit_rows)
