"""The sampler's choice of tokens, on our C kernels."""

import ctypes
from collections.abc import Sequence as Rows

import torch
from torch import Tensor

from tokenlane.engine.backends.cpu.kernels import binding
from tokenlane.engine.sampling.sampler import is_greedy
from tokenlane.engine.scheduling.sequence import Sequence


class NativeChooser:
    """Chooses for `HostSampler`, all rows in one call."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._scratch = (ctypes.c_float * 0)()

    def __call__(self, logits: Tensor, rows: Rows[int], sequences: Rows[Sequence]) -> list[int]:
        logits, threads = logits.contiguous(), torch.get_num_threads()
        width = logits.shape[1]
        if len(self._scratch) < threads * width:
            self._scratch = (ctypes.c_float * (threads * width))()
        choices = (binding.Choice * len(rows))(*map(_choice, rows, sequences))
        matrix = binding.Matrix(logits.data_ptr(), width, width)
        self._library.tokenlane_sample(matrix, choices, len(rows), self._scratch, threads)
        return [choice.token for choice in choices]


def _choice(row: int, sequence: Sequence) -> binding.Choice:
    if is_greedy(request := sequence.request):
        return binding.Choice(row)
    filters = (request.top_k, request.top_p, request.min_p)
    return binding.Choice(row, request.temperature, *filters, 1 - sequence.random.random())
