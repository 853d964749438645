"""Readies a loaded model for a GPU: the warm-up, the memory that is left, and the graphs."""

import logging

from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.models.base import Runner
from tokenlane.engine.models.cache_spec import Capacity
from tokenlane.engine.models.decoder import DecoderRunner
from tokenlane.engine.sampling.sampler import HostSampler, Sampler
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.engine.worker.notes import StartupNotes, summary
from tokenlane.pipeline.executor import GenerationRequest

logger = logging.getLogger(__name__)

# Sampling with the settings that take the most memory.
_HUNGRIEST = GenerationRequest(token_ids=(0,), max_tokens=1, top_p=0.9, logprobs=1)


def warm_up(
    runner: Runner, backend: GpuBackend, budget: Budget, context_length: int
) -> tuple[Sampler, int]:
    """Compiles the kernels on the largest step. Also returns the bytes that it leaves free."""
    sampler: Sampler
    if backend.stager:
        backend.stager.recurrent = runner.cache_spec.bytes_per_sequence > 0

    def largest_step() -> None:
        nonlocal sampler
        runner.allocate_cache(Capacity(1))  # All chunks share it, since no result is used.
        chunked = runner.cache_spec.chunks_prompts
        chunks = _largest_step(budget, context_length) if chunked else [_chunk(1, 1)]
        logits = runner.forward(chunks)[:1].repeat(budget.logit_rows, 1)
        runner.release(0)
        sampler = HostSampler()
        if backend.stager:
            from tokenlane.engine.backends.cuda.sampler import DeviceSampler
            from tokenlane.engine.backends.cuda.selfcheck import check_sampler

            sampler = DeviceSampler(backend.gpu, backend.stager.results, *logits.shape)
            check_sampler(sampler, logits)
        drafted = DraftVerifier(Sequence(0, _HUNGRIEST), 0, [0] * (len(logits) - 1))
        sampler.launch(logits, [drafted])()

    try:
        spare = backend.gpu.memory_to_spare(largest_step)
    except Exception as error:
        if not backend.stager:
            raise
        backend.fall_back(error)
        spare = backend.gpu.memory_to_spare(largest_step)
    return sampler, spare


def with_graphs(
    runner: Runner, backend: GpuBackend, budget: Budget, context_length: int, notes: StartupNotes
) -> Runner:
    """The cache must be allocated. Torch's attention has shapes that no graph could follow."""
    if not (isinstance(runner, DecoderRunner) and backend.stager):
        return runner
    from tokenlane.engine.backends.cuda.graphs import GraphRunner

    try:
        graphs = GraphRunner(runner, backend.gpu, backend.stager, budget, context_length)
        graphs.check(backend.dtype)
    except Exception as error:
        backend.gpu.synchronize()  # After a fault in a kernel nothing can run, and this raises.
        logger.warning("The CUDA graphs failed", exc_info=error)
        line = f"running without CUDA graphs, which is slower: {summary(error)}"
        notes.fall_back("cuda_graphs", line)
        return runner
    notes.add(f"CUDA graphs for steps of up to {graphs.most_rows} tokens")
    return graphs


def _largest_step(budget: Budget, context_length: int) -> list[Chunk]:
    """One token that decodes, and prompts for the rest."""
    chunks, tokens, logit_rows = [_chunk(1, 1)], budget.tokens - 1, budget.logit_rows - 1
    while (length := min(tokens, context_length)) and len(chunks) < max(budget.sequences, 2):
        chunks.append(_chunk(length, min(length, logit_rows)))
        tokens, logit_rows = tokens - length, logit_rows - chunks[-1].logit_rows
    return chunks


def _chunk(length: int, logit_rows: int) -> Chunk:
    return Chunk(0, [0] * length, 0, length, [0] * blocks_for(length), logit_rows)
