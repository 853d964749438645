"""The C kernels, in every build that this CPU can run."""

import gguf
import numpy as np
import torch

from tokenlane.engine.backends.cpu.kernels.binding import Unavailable, usable_builds
from tokenlane.engine.weights.gguf.blocks import AS_4_BITS, PACKED
from tokenlane.engine.weights.quantized import QuantizedMatrix

try:
    BUILDS = list(usable_builds())
except Unavailable:
    BUILDS = []

READERS = PACKED | AS_4_BITS


def framed(rows, width):
    """A matrix inside a larger one, and a check that nothing around it was written."""
    frame = torch.randn(rows + 2, width + 9)
    before, inner = frame.clone(), frame[:rows, 4 : 4 + width]

    def untouched():
        changed = before != frame
        changed[:rows, 4 : 4 + width] = False
        return not changed.any()

    return inner, untouched


def activations(rows, width):
    """Uneven in size, and none so near a tie that two ways of rounding to int8 could differ."""
    x, _ = framed(rows, width)
    x.copy_(torch.randint_like(x, -126, 127) + torch.rand_like(x) * 0.8 - 0.4)
    for row in range(rows):
        x[row, row % 12 :: 16] = 127 * (-1) ** row
    return x.mul_(torch.rand(rows, width).repeat_interleave(32, 1)[:, :width] / 50)


def random_blocks(kind, outputs, inputs, largest=4.0):
    """Any bytes whose values are of an ordinary size, since `gguf` can quantize to few types."""
    stored = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[stored]
    rng, blocks = np.random.default_rng(0), np.empty((0, size), np.uint8)
    while len(blocks) < 64:
        drawn = rng.integers(0, 256, (1024, size), np.uint8)
        with np.errstate(all="ignore"):
            peaks = abs(gguf.dequantize(drawn, stored)).max(1)
        blocks = np.vstack((blocks, drawn[(peaks < largest) & (peaks > largest / 50)]))
    return rng.choice(blocks, (outputs, inputs // weights)).reshape(outputs, -1)


def gguf_matrix(kind, outputs, inputs):
    """With its values as the `gguf` package gives them."""
    stored, data = gguf.GGMLQuantizationType[kind], random_blocks(kind, outputs, inputs)
    blocks = torch.from_numpy(data).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[stored][1]))
    matrix = QuantizedMatrix((outputs, inputs), lambda rows: READERS[kind](blocks[rows]))
    return matrix, torch.from_numpy(gguf.dequantize(data, stored))
