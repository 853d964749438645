"""bf16 weights in 12 bits with no loss, since decoding is as fast as the weights are small.

Nearly all of a matrix's high bytes, the sign and most of the exponent, take one of 16 values.
The few others are listed apart. bf12.c has the layout.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenlane.engine.backends.cpu.arena import Arena
from tokenlane.engine.backends.cpu.kernels.binding import DEPTH_UNIT, PANEL, Format, Layout
from tokenlane.engine.backends.cpu.packing import Panels, padded, panels_of, plain_steps
from tokenlane.engine.weights.pieces import map_pieces
from tokenlane.engine.weights.quantized import SUPERBLOCK

_SIZES = 8  # of the high byte, each with two signs
_MOST_EXCEPTIONS = 0.01  # With more, as in a pruned model, plain bf16 is faster.
_SAMPLED_ROWS = 64
_UNIT_WEIGHTS = DEPTH_UNIT * PANEL


def pack_bf12(weight: Tensor, arena: Arena) -> Panels | None:
    """`weight` holds only values of bf16. None if they are spread too widely."""
    sample = weight[:: max(len(weight) // _SAMPLED_ROWS, 1)].bfloat16().contiguous()
    counts = np.bincount((sample.view(torch.int16).numpy() >> 8 & 127).ravel(), minlength=128)
    covered = np.convolve(counts, np.ones(_SIZES), "valid")
    if covered.max() < (1 - _MOST_EXCEPTIONS) * counts.sum():
        return None
    least, (outputs, inputs) = int(covered.argmax()), weight.shape
    units = padded(inputs, DEPTH_UNIT) // DEPTH_UNIT
    shape = (padded(outputs, PANEL) // PANEL, units, _UNIT_WEIGHTS * 3 // 2)
    panels = arena.zeros(shape, torch.uint8)

    def pack(rows: slice) -> NDArray[np.int64]:
        steps = plain_steps(weight[rows].bfloat16()).contiguous().view(torch.int16).numpy()
        found = _compress(steps.reshape(-1, _UNIT_WEIGHTS), least, panels_of(rows, panels))
        found += rows.start * units * DEPTH_UNIT * 2 << 8
        return found

    # Each is its byte's place among the panels in plain bf16, and then that byte.
    found = np.sort(np.concatenate(map_pieces(pack, weight.shape, PANEL)))
    panel, entries = np.divmod(found, units * _UNIT_WEIGHTS * 2 << 8)
    ends = np.searchsorted(panel, np.arange(len(panels)), "right")
    starts = np.append(0, ends[:-1]) + np.arange(len(panels)) + len(panels)
    lists = np.insert(entries, ends, np.iinfo(np.int32).max)
    exceptions = torch.from_numpy(np.concatenate((starts, lists)).astype(np.int32))
    layout = Layout(
        format=Format.BF12,
        superblock_bytes=SUPERBLOCK * PANEL * 3 // 2,
        panel_bytes=panels[0].numel(),
        table=tuple(sign | least + size for sign in (0, 128) for size in range(_SIZES)),
        exceptions=exceptions.data_ptr(),
    )
    return Panels(
        panels.flatten(1), None, layout=layout, shape=(outputs, inputs), exceptions=exceptions
    )


def _compress(units: NDArray[np.int16], least: int, out: Tensor) -> NDArray[np.int64]:
    """From [units, their weights]. Returns the exceptions."""
    first, second = np.hsplit(units.view(np.uint16), 2)
    codes, low = np.hsplit(out.numpy().reshape(len(units), -1), [_UNIT_WEIGHTS // 2])
    np.bitwise_or(first & 255, second << 8, out=low.view(np.uint16))
    high = (first >> 8 | second & 0xFF00).view(np.uint8)
    sizes = (high & 127) - np.uint8(least)
    nibbles = (sizes & 7).view(np.uint16) | high.view(np.uint16) >> 4 & 0x0808
    first, second = np.hsplit(nibbles, 2)
    np.bitwise_or(first, second << 4, out=codes.view(np.uint16))
    found = np.flatnonzero(sizes >= _SIZES)
    unit, byte = np.divmod(found, _UNIT_WEIGHTS)
    places: NDArray[np.int64] = (2 * unit + byte % 2) * _UNIT_WEIGHTS + (byte | 1)
    return places << 8 | high.ravel()[found]
