"""Puts the native linear into a model of transformers."""

from functools import cached_property

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.cpu.packing import fits


class NativeLinear(nn.Module):
    """Stands in for `nn.Linear` or `Conv1D`, and holds only the packed weights."""

    def __init__(self, original: nn.Linear | Conv1D, backend: NativeBackend) -> None:
        super().__init__()
        self._transposed = isinstance(original, Conv1D)
        weight = original.weight.T if self._transposed else original.weight
        self.out_features, self.in_features = weight.shape
        self.bias = original.bias
        self._backend, self._weights = backend, backend.pack(_narrowest(weight), original.bias)

    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty(*x.shape[:-1], self.out_features)
        rows, out_rows = x.reshape(-1, self.in_features).float(), out.view(-1, self.out_features)
        program = self._backend.record(
            lambda ops: ops.linear(rows.contiguous(), self._weights, out_rows)
        )
        program(len(rows))
        return out

    @cached_property
    def weight(self) -> Tensor:
        """Unpacked again for the few models that read it themselves."""
        weight = self._backend.lookup(self._weights, torch.arange(self.out_features))
        return weight.T if self._transposed else weight


def use_native_linears(model: nn.Module, backend: NativeBackend) -> None:
    """Subclasses are left alone: they have a forward pass of their own."""
    for name in [name for name, x in model.named_modules() if type(x) in (nn.Linear, Conv1D)]:
        original = model.get_submodule(name)
        assert isinstance(original, nn.Linear | Conv1D)
        model.set_submodule(name, NativeLinear(original, backend))


def _narrowest(weight: Tensor) -> Tensor:
    """Back in the precision it was stored in."""
    return next((weight.to(x) for x in (torch.bfloat16, torch.float16) if fits(weight, x)), weight)
