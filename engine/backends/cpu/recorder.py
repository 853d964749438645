"""Writes operations as the structs of kernels.h."""

import ctypes
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from tokenlane.engine.backends.cpu.kernels import binding
from tokenlane.engine.backends.cpu.kernels.binding import (
    DEPTH_UNIT,
    LOW_RANK_SEGMENT,
    PANEL,
    Format,
)
from tokenlane.engine.backends.cpu.packing import Panels, padded
from tokenlane.engine.backends.operands import (
    Activation,
    Adapters,
    Convolution,
    ExpertWeights,
    Function,
    LayerCache,
    LowRank,
    Recurrence,
    Weights,
)

_READ_PAST = 256  # floats: AMX reads 16 rows, however few there are


class Recorder:
    """Checks what C would take on trust, and keeps alive the tensors that it points to."""

    def __init__(self, *, narrow: bool) -> None:
        self._narrow = narrow
        self.calls: list[ctypes.Structure] = []
        self.capacity = 1 << 62
        self._tensors: list[Tensor] = []
        self._scratches: dict[str, Tensor] = {}

    def linear(self, x: Tensor, weights: Weights, out: Tensor, *, add: bool = False) -> None:
        self._linear(x, weights, out, out.shape[1], len(x)).add = add

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        if x.shape[1] % len(weight):
            raise ValueError(f"a norm of {len(weight)} does not divide {x.shape[1]} columns")
        matrices = self._matrices(x, out)
        self.calls.append(binding.RmsNorm(*matrices, self._pointer(weight), len(weight), epsilon))

    def rotate(self, heads: Tensor, head_size: int, cos: Tensor, sin: Tensor) -> None:
        self.calls.append(binding.Rotary(*self._matrices(heads, cos, sin), head_size))

    def activate(
        self,
        x: Tensor,
        how: Activation,
        factor: Tensor | None,
        out: Tensor,
        rows_per_token: int = 1,
    ) -> None:
        settings = (
            get_args(Function).index(how.function),
            how.steepness,
            how.limit,
            rows_per_token,
        )
        self.calls.append(binding.Activation(*self._matrices(x, factor, out), *settings))

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        self.calls.append(binding.Add(*self._matrices(x, out), scale))

    def attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, cache: LayerCache, out: Tensor
    ) -> None:
        spec = cache.spec
        pointers = map(self._pointer, (cache.keys, cache.values, spec.sinks))
        settings = (spec.kv_heads, spec.window or 0, spec.scale, spec.soft_cap or 0, spec.causal)
        call = binding.Attention(*self._matrices(q, k, v, out), *pointers, *settings)
        call.keys.width = spec.kv_heads * spec.key_size
        call.values.width = spec.kv_heads * spec.value_size
        self.calls.append(call)

    def mix_experts(
        self, x: Tensor, logits: Tensor, experts: ExpertWeights, out: Tensor, *, add: bool
    ) -> None:
        routing, count = experts.routing, logits.shape[1]
        if not 0 < routing.chosen <= count:
            raise ValueError(f"{routing.chosen} of {count} experts cannot be chosen")
        choices, bounds = len(x) * routing.chosen, torch.zeros(count + 1, dtype=torch.int32)
        lists = map(self._pointer, (bounds, *self._scratch("choices", 3, choices)))
        groups = ctypes.pointer(binding.Groups(count, routing.chosen, *lists))
        vectors = map(self._pointer, (routing.bias, routing.scales))
        self.calls.append(
            binding.Route(
                *self._matrices(logits), groups, *vectors, routing.sigmoid, routing.normalize
            )
        )

        def project(x: Tensor, weights: Weights, out: Tensor) -> binding.Linear:
            call = self._linear(x, weights, out, count * padded(out.shape[1], PANEL), choices)
            call.groups = groups
            return call

        widened = [self._scratch(name, choices, experts.width) for name in ("gates", "factors")]
        forms = [_input_form(weights) for weights in experts.inputs]
        for index, weights in enumerate(experts.inputs):
            call = project(x, weights, widened[index])
            call.gathers, call.copied = True, index > 0 and forms[index] == forms[0]
        factor = widened[1] if len(experts.inputs) > 1 else None
        self.activate(widened[0], experts.activation, factor, widened[0], routing.chosen)
        results = self._scratch("results", choices, out.shape[1])
        project(widened[0], experts.output, results)
        self.calls.append(binding.Combine(*self._matrices(results, out), groups, add))

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None:
        weight = convolution.weight
        pointers = map(self._pointer, (weight, convolution.bias, convolution.states))
        self.calls.append(
            binding.Convolution(*self._matrices(x, out), *pointers, len(weight), convolution.silu)
        )

    def recur(
        self,
        qkv: Sequence[Tensor],
        steps: Tensor,
        rates: Tensor | None,
        how: Recurrence,
        out: Tensor,
    ) -> None:
        matrices = self._matrices(*qkv, steps, rates, out)
        pointers = map(self._pointer, (how.decays, how.step_bias, how.skip, how.states))
        self.calls.append(binding.Recurrence(*matrices, *pointers, how.key_size, *how.step_limits))

    def adapt(self, x: Tensor, adapters: Adapters, chosen: Tensor, outs: Sequence[Tensor]) -> None:
        listed = [matrices for each in zip(*adapters, strict=True) for matrices in each]
        structs = (binding.LowRank * len(listed))(*map(self._low_rank, listed))
        most_rank = padded(max(struct.rank for struct in structs), PANEL)
        segments = -(-x.shape[1] // LOW_RANK_SEGMENT)
        scratch = self._scratch("low rank", len(x), len(outs) * segments * most_rank)
        halves = next(filter(None, listed)).shrink.dtype == torch.float16
        self.calls.append(
            binding.Adapt(
                *self._matrices(x), (binding.Matrix * len(outs))(*self._matrices(*outs)), structs,
                self._pointer(chosen), self._pointer(scratch), len(outs), most_rank,
                Format.FP16 if halves else Format.FP32,
            )
        )  # fmt: skip

    def _low_rank(self, matrices: LowRank | None) -> binding.LowRank:
        if matrices is None:
            return binding.LowRank()
        return binding.LowRank(*map(self._pointer, matrices), matrices.expand.shape[1])

    def _linear(
        self, x: Tensor, weights: Weights, out: Tensor, outputs: int, rows: int
    ) -> binding.Linear:
        assert isinstance(weights, Panels)
        if weights.shape != (outputs, x.shape[1]):
            raise ValueError(f"the weights do not map {x.shape[1]} columns to {out.shape[1]}")
        scratch = self._scratch("input", 1, rows * padded(x.shape[1], DEPTH_UNIT) + _READ_PAST)
        panels, *others = map(self._pointer, (weights.data, weights.bias, weights.order, scratch))
        self._pointer(weights.exceptions)
        layout = ctypes.pointer(weights.layout)
        call = binding.Linear(*self._matrices(x, out), panels, layout, *others, self._narrow)
        self.calls.append(call)
        return call

    def _scratch(self, purpose: str, rows: int, width: int) -> Tensor:
        """Operations share it, since each is over before the next begins."""
        if rows * width > len(self._scratches.get(purpose, ())):
            self._scratches[purpose] = torch.empty(rows * width)
        return self._scratches[purpose][: rows * width].view(rows, width)

    def _pointer(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def _matrices(self, *tensors: Tensor | None) -> list[binding.Matrix]:
        return [binding.Matrix() if x is None else self._matrix(x) for x in tensors]

    def _matrix(self, tensor: Tensor) -> binding.Matrix:
        if tensor.dtype != torch.float32 or (tensor.stride(1) != 1 and tensor.shape[1] > 1):
            raise ValueError("the kernels need fp32 rows with no gaps")
        self.capacity = min(self.capacity, len(tensor))
        return binding.Matrix(self._pointer(tensor), tensor.shape[1], tensor.stride(0))


def _input_form(weights: Weights) -> tuple[int, int, int]:
    """Weights for which it is equal have their input copied in the same way."""
    assert isinstance(weights, Panels)
    return weights.layout.format, weights.layout.group, id(weights.order)
