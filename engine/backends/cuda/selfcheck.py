"""Each kernel against torch: on this device, in the model's own shapes, before its first use."""

import random
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda import fusion
from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.launches import Attention, Convolve, Launch, Norm, Recur
from tokenlane.engine.backends.cuda.staging import Stager
from tokenlane.engine.backends.cuda.trials import SPANS, Inputs, Trial, trial_of
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.sampling.sampler import HostSampler, Sampler
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.pipeline.executor import GenerationRequest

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
        rows, staged, packed = _ROWS, None, None
        if isinstance(launch, Attention | Convolve | Recur):
            chunks = _scattered_chunks()
            packed = self._reference.stage(chunks)
            rows, blocks = len(packed.token_ids), max(len(chunk.blocks) for chunk in chunks)
            stager = Stager(self._gpu, len(chunks), blocks, rows)
            stager.recurrent = True
            staged = stager.stage(chunks)
        ours: list[Tensor] = []
        expected: list[Tensor] = []
        inputs = [Inputs(self._reference, rows) for _ in range(2)]
        fusion.run(fusion.fuse(lambda ops: ours.extend(trial(ops, inputs[0]))), rows, staged)
        self._reference.record(lambda ops: expected.extend(trial(ops, inputs[1])))(rows, packed)
        tolerance = _TOLERANCES.get(self._reference.dtype, _FP32_TOLERANCE)
        for a, b in zip(ours, expected, strict=True):
            errors = (a.float() - b.float()).norm(dim=-1)
            if not (errors <= tolerance * b.float().norm(dim=-1)).all():
                raise Mismatch(f"the {type(launch).__name__} kernel differs from torch")
        self._passed.add(trial)


def _scattered_chunks() -> list[Chunk]:
    counts = [blocks_for(end) for _, end in SPANS]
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
        for index, ((start, end), count) in enumerate(zip(SPANS, counts, strict=True))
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
