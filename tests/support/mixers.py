"""The operations beyond Llama's, on random operands that are the same for every backend."""

import math

import torch

from support.native import gguf_matrix
from tokenlane.engine.backends.operands import (
    Activation,
    Convolution,
    ExpertWeights,
    LowRank,
    Recurrence,
    Routing,
)
from tokenlane.engine.scheduling.batch import Chunk

# One sequence begins, and two go on from their states.
CHUNKS = [
    Chunk(n, [0] * 99, start, end, range(7), 0, state=state)
    for n, (start, end, state) in enumerate([(5, 6, 2), (0, 37, 0), (9, 11, 3)])
]
ROWS = 40


def experts(backend, kind=None, *, sigmoid=False, function="silu"):
    count, hidden, width = 19, 256, 96 if kind else 41
    shapes = [(width, hidden)] * (1 if function == "relu2" else 2) + [(hidden, width)]
    *inputs, output = (
        backend.pack_experts(
            gguf_matrix(kind, count * rows, columns)[0]
            if kind
            else torch.randn(count * rows, columns) / 9,
            torch.randn(count * rows),
            count,
        )
        for rows, columns in shapes
    )
    bias = torch.rand(count) if sigmoid else None
    routing = Routing(
        chosen=3, sigmoid=sigmoid, normalize=sigmoid, scales=torch.rand(count), bias=bias
    )
    activation = Activation(function, 1.7, 2.0)
    weights = ExpertWeights(
        inputs=inputs, output=output, width=width, activation=activation, routing=routing
    )
    x, logits, out = (torch.randn(ROWS, columns) for columns in (hidden, count, hidden))
    return lambda ops: ops.mix_experts(x, logits, weights, out, add=True), [out]


def convolution(backend, taps=4):
    x, out, states = torch.randn(ROWS, 531), torch.zeros(ROWS, 531), torch.randn(4, taps - 1, 531)
    how = Convolution(torch.randn(taps, 531), torch.randn(531), taps == 4, states)
    return lambda ops: ops.convolve(x, how, out), [out, states]


def recurrence(backend, *, delta_rule):
    """It runs twice, so that the result shows the states that the first run has left."""
    q, k, v, steps, rates, out = (torch.randn(ROWS, width) for width in (42, 42, 150, 6, 6, 150))
    how = Recurrence(
        key_size=21,
        decays=-torch.rand(6) / 9,
        step_bias=torch.randn(6),
        skip=None if delta_rule else torch.randn(6),
        step_limits=(0, math.inf) if delta_rule else (0.1, 1.5),
        states=backend.allocate_states(4, backend.state_shape(6, 25, 21)).zero_(),
    )

    def describe(ops):
        for _ in range(2):
            ops.recur((q, k, v), steps, rates if delta_rule else None, how, out)

    return describe, [out]


def adapters(backend):
    x, outs = torch.randn(ROWS, 1100), [torch.randn(ROWS, width) for width in (531, 7)]
    each = [
        [
            LowRank(torch.randn(r, 1100) / 30, torch.randn(out.shape[1], r)) if r else None
            for r in ranks
        ]
        for out, ranks in zip(outs, [(16, 3, 40), (0, 17, 1)], strict=True)
    ]
    packed, chosen = backend.pack_adapters(each), torch.tensor([2, -1, 0, 0, 1] * 4 + [1] * 20)
    return lambda ops: ops.adapt(x, packed, chosen, outs), outs


def gelu(backend):
    x, out = torch.linspace(-30, 30, ROWS * 37).view(ROWS, 37), torch.zeros(ROWS, 37)
    return lambda ops: ops.activate(x, Activation("gelu"), None, out), [out]


CASES = {
    "experts": experts,
    "clamped experts": lambda backend: experts(backend, "Q4_0", function="clamped_silu"),
    "sigmoid experts": lambda backend: experts(backend, "Q8_0", sigmoid=True, function="relu2"),
    "convolution": convolution,
    "short convolution": lambda backend: convolution(backend, 2),
    "delta net": lambda backend: recurrence(backend, delta_rule=True),
    "mamba": lambda backend: recurrence(backend, delta_rule=False),
    "adapters": adapters,
    "gelu": gelu,
}


def prepare(name, backend):
    """What describes the operations, and the tensors that they write."""
    torch.manual_seed(0)
    return CASES[name](backend)
