"""Each kernel against torch: on this device, in the model's own shapes, before its first use."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.backends.base import AttentionSpec, Operations, Weights
from tokenlane.engine.backends.cuda import fusion
from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.staging import Stager
from tokenlane.engine.backends.scaling import Scaling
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
# Two chunks that attend in tiles, a draft and a single token, as (start, end).
_SPANS = ((70, 105), (0, 17), (30, 32), (150, 151))
_WINDOW, _SOFT_CAP = 77, 2.0  # A model's own would change nothing in so small a trial.
_DRAWS: tuple[dict[str, Any], ...] = (
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 0.7, "top_p": 0.6},
    {"top_k": 9, "min_p": 0.01},
)

# Does its operations on fresh inputs, the same each time, and returns what they write.
_Trial = Callable[[Operations, "_Inputs"], list[Tensor]]


class Mismatch(Exception):
    """A kernel disagrees with torch."""


class SelfCheck:
    """Tries each kind and shape of launch once."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self._gpu, self._reference = gpu, TorchBackend(gpu.device, dtype)
        self._passed: set[_Trial] = set()

    def require(self, launch: fusion.Launch) -> None:
        """Raises `Mismatch`, or whatever keeps the kernel from running."""
        if isinstance(launch, fusion.Norm) and launch.residual:
            self.require(launch.residual)
        if (trial := _trial_of(launch)) is None or trial in self._passed:
            return
        rows, staged, packed = _ROWS, None, None
        if isinstance(trial, _Attention):
            chunks = _scattered_chunks()
            packed = self._reference.stage(chunks)
            rows, blocks = len(packed.token_ids), max(len(chunk.blocks) for chunk in chunks)
            staged = Stager(self._gpu, len(chunks), blocks, rows).stage(chunks)
        ours: list[Tensor] = []
        expected: list[Tensor] = []
        inputs = [_Inputs(self._reference, rows) for _ in range(2)]
        fusion.run(fusion.fuse(lambda ops: ours.extend(trial(ops, inputs[0]))), rows, staged)
        self._reference.record(lambda ops: expected.extend(trial(ops, inputs[1])))(rows, packed)
        tolerance = _TOLERANCES.get(self._reference.dtype, _FP32_TOLERANCE)
        for a, b in zip(ours, expected, strict=True):
            errors = (a.float() - b.float()).norm(dim=-1)
            if not (errors <= tolerance * b.float().norm(dim=-1)).all():
                raise Mismatch(f"the {type(launch).__name__} kernel differs from torch")
        self._passed.add(trial)


class _Inputs:
    """Random tensors, the same for the kernels and for torch."""

    def __init__(self, backend: TorchBackend, rows: int) -> None:
        self.backend, self.rows = backend, rows
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(self.backend.device, self.backend.dtype)


@dataclass(frozen=True)
class _Norm:
    width: int
    size: int
    residual: bool

    def __call__(self, ops: Operations, inputs: _Inputs) -> list[Tensor]:
        x, out = (inputs.normal(inputs.rows, self.width) for _ in range(2))
        if self.residual:
            weights = Weights(inputs.normal(self.width, 16) / 4, None)
            ops.linear(inputs.normal(inputs.rows, 16), weights, x, add=True)
        ops.rms_norm(x, inputs.normal(self.size), 1e-5, out)
        return [x, out]


@dataclass(frozen=True)
class _QuantizedLinear:
    """The model's own weights, of which one of each shape and type is tried."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    weights: Weights = field(compare=False)
    inputs: int

    def __call__(self, ops: Operations, inputs: _Inputs) -> list[Tensor]:
        out = inputs.normal(inputs.rows, self.shape[0])
        ops.linear(inputs.normal(inputs.rows, self.inputs), self.weights, out)
        return [out]


@dataclass(frozen=True)
class _GatedSilu:
    width: int

    def __call__(self, ops: Operations, inputs: _Inputs) -> list[Tensor]:
        gate, up = inputs.normal(inputs.rows, 2 * self.width).chunk(2, dim=1)
        ops.gated_silu(gate, up, gate)
        return [gate]


@dataclass(frozen=True)
class _Attention:
    spec: AttentionSpec  # without its sinks, so that equal layers compare equal
    heads: int
    sinks: bool
    rotary: bool

    def __call__(self, ops: Operations, inputs: _Inputs) -> list[Tensor]:
        sinks = inputs.normal(self.heads).float() + 3 if self.sinks else None
        spec, rows = replace(self.spec, sinks=sinks), inputs.rows
        cache = inputs.backend.allocate_cache(spec, sum(blocks_for(end) for _, end in _SPANS))
        for stored in (cache.keys, cache.values):
            stored.copy_(inputs.normal(*stored.shape))
        widths = (
            self.heads * spec.key_size,
            *(x[0, 0].numel() for x in (cache.keys, cache.values)),
        )
        qkv = inputs.normal(rows, sum(widths))
        q, k, v = qkv.split_with_sizes(widths, dim=1)
        q *= spec.key_size**-0.5 / spec.scale  # Steeper scores would magnify rounding.
        if self.rotary:
            angles = inputs.normal(rows, spec.key_size // 2)
            ops.rotate(qkv[:, : -widths[2]], angles.cos(), angles.sin())
        out = inputs.normal(rows, self.heads * spec.value_size)
        ops.attend(q, k, v, cache, out)
        return [out, cache.keys, cache.values]


def _trial_of(launch: fusion.Launch) -> _Trial | None:
    match launch:
        case fusion.Norm():
            return _Norm(launch.x.shape[1], len(launch.weight), launch.residual is not None)
        case fusion.Linear(weights=Weights(data=codes, scaling=Scaling(inputs=inputs))):
            return _QuantizedLinear(codes.shape, codes.dtype, launch.weights, inputs)
        case fusion.GatedSilu():
            return _GatedSilu(launch.gate.shape[1])
        case fusion.Attention():
            spec = launch.cache.spec
            return _Attention(
                replace(
                    spec,
                    sinks=None,
                    window=_WINDOW if spec.window else None,
                    soft_cap=_SOFT_CAP if spec.soft_cap else None,
                ),
                heads=launch.q.shape[1] // spec.key_size,
                sinks=spec.sinks is not None,
                rotary=launch.angles is not None,
            )
    return None  # Sums and other linears are torch's own.


def _scattered_chunks() -> list[Chunk]:
    counts = [blocks_for(end) for _, end in _SPANS]
    blocks = random.Random(0).sample(range(sum(counts)), sum(counts))
    return [
        Chunk(0, [0] * end, start, end, [blocks.pop() for _ in range(count)], 0, index=index)
        for index, ((start, end), count) in enumerate(zip(_SPANS, counts, strict=True))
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
