"""Each kernel against torch: on this device, in the model's own shapes, before its first use."""

import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda import fusion
from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.kernels.linear import MOST_PACKED_ROWS, suits_fp8_cores
from tokenlane.engine.backends.cuda.launches import (
    Attention,
    Convolve,
    Launch,
    Linear,
    MixExperts,
    Norm,
    Recur,
)
from tokenlane.engine.backends.cuda.staging import Stager
from tokenlane.engine.backends.cuda.trials import SPANS, Inputs, Trial, trial_of
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.sampling.sampler import HostSampler, Sampler
from tokenlane.engine.scheduling.batch import Batch, Chunk
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.pipeline.executor import GenerationRequest

Spans = tuple[tuple[int, int], ...]

# Of a row's error against its length. Rounding gives under a fifth of this.
_TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.01}
_FP32_TOLERANCE = 1e-3
_ROWS = 3
_DRAWS: tuple[dict[str, Any], ...] = (
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 0.7, "top_p": 0.6},
    {"top_k": 9, "min_p": 0.01},
)


class Mismatch(Exception):
    """A kernel disagrees with torch."""


class SelfCheck:
    """Tries each kind and shape of launch once."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self._gpu, self._reference = gpu, TorchBackend(gpu.device, dtype)
        self._passed: set[Trial] = set()

    def require(self, launch: Launch) -> None:
        """Raises `Mismatch`, or whatever keeps the kernel from running."""
        if isinstance(launch, Norm) and launch.residual:
            self.require(launch.residual)
        if (trial := trial_of(launch)) is None or trial in self._passed:
            return
        if isinstance(launch, Attention | Convolve | Recur):
            chunks = _scattered_chunks(_spans(launch))
            packed = self._reference.stage(chunks)
            rows, blocks = len(packed.token_ids), max(len(chunk.blocks) for chunk in chunks)
            stager = Stager(self._gpu, len(chunks), blocks, rows)
            stager.recurrent = True
            self._compare(launch, trial, rows, stager.stage(chunks), packed)
        else:
            for rows in _row_counts(launch):
                self._compare(launch, trial, rows, None, None)
        self._passed.add(trial)

    def _compare(
        self, launch: Launch, trial: Trial, rows: int, staged: Batch | None, packed: Batch | None
    ) -> None:
        ours: list[Tensor] = []
        expected: list[Tensor] = []
        inputs = [Inputs(self._reference, rows) for _ in range(2)]
        launches = fusion.fuse(lambda ops: ours.extend(trial(ops, inputs[0])))
        if isinstance(launch, Recur | MixExperts):
            (own,) = launches
            assert isinstance(own, Recur | MixExperts)
            launches = [replace(own, most_own_rows=launch.most_own_rows)]
        fusion.run(launches, rows, staged)
        self._reference.record(lambda ops: expected.extend(trial(ops, inputs[1])))(rows, packed)
        tolerance = _TOLERANCES.get(self._reference.dtype, _FP32_TOLERANCE)
        for a, b in zip(ours, expected, strict=True):
            errors = (a.float() - b.float()).norm(dim=-1)
            if not (errors <= tolerance * b.float().norm(dim=-1)).all():
                raise Mismatch(f"the {type(launch).__name__} kernel differs from torch")


def _row_counts(launch: Launch) -> tuple[int, ...]:
    """Products have other kernels for many rows, except on FP8's own cores."""
    if isinstance(launch, MixExperts):
        return (_ROWS if launch.most_own_rows is None else launch.most_own_rows + 1,)
    if isinstance(launch, Linear) and not suits_fp8_cores(launch.x, launch.weights):
        return _ROWS, MOST_PACKED_ROWS + 1
    return (_ROWS,)


def _spans(launch: Launch) -> Spans:
    if not (isinstance(launch, Recur) and launch.most_own_rows):
        return SPANS
    # The library also tunes its kernels on the first chunk that it gets.
    (start, _), *others = SPANS
    return (start, start + launch.most_own_rows + 1), *others


def _scattered_chunks(spans: Spans) -> list[Chunk]:
    counts = [blocks_for(end) for _, end in spans]
    blocks = random.Random(0).sample(range(sum(counts)), sum(counts))
    return [
        Chunk(
            0,
            [0] * end,
            start,
            end,
            [blocks.pop() for _ in range(count)],
            0,
            index=index,
            state=index,
        )
        for index, ((start, end), count) in enumerate(zip(spans, counts, strict=True))
    ]


def check_sampler(sampler: Sampler, like: Tensor) -> None:
    """Against the host's, on logits of the width, type and device of `like`."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1, like.shape[1], generator=generator)
    # With few likely tokens, rounding is most unlikely to decide between two of them.
    likely = torch.randperm(like.shape[1], generator=generator)[:40]
    logits[0, likely] += 30
    logits = logits.to(like.dtype)

    def draw(using: Sampler, rows: Tensor, number: int) -> list[int]:
        prompt = tuple(likely[::2].tolist())
        request = GenerationRequest(token_ids=prompt, max_tokens=2, seed=number, **_DRAWS[number])
        verifier = DraftVerifier(Sequence(0, request), 0, ())
        verifier.sequence.admission = -2 - number  # unlike any other
        using.launch(rows, [verifier])()
        return [token.id for token in verifier.tokens]

    for number in range(len(_DRAWS)):
        expected = draw(HostSampler(), logits.clone(), number)
        if draw(sampler, logits.to(like.device), number) != expected:
            raise Mismatch("the sampling kernels differ from torch")
