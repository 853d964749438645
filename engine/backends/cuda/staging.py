"""A step's batch as the device gets it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.transfer import Arrays, Upload
from tokenlane.engine.scheduling.batch import Batch, Chunk

# Each token of a chunk up to this long attends on its own, as in decoding. That covers drafts.
SHORT_CHUNK = 16
TILE_ROWS = 128  # Longer chunks attend in tiles.

_HOST = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class StagedBatch(Batch):
    """With the plan of its attention. A row of padding has no slot and sees nothing: both -1."""

    table_offsets: Tensor  # [tokens] where its sequence's blocks begin in the flattened tables
    short_rows: Tensor  # the rows of short chunks, and those of padding
    tiles: Tensor  # [tiles, 2] the first row and the end of each


class Stager:
    """Sends batches to the device, also those with tokens that only the device knows yet."""

    def __init__(self) -> None:
        self._drawn = torch.empty(0)

    def stand_ins(self, drawn: Tensor) -> range:
        """Negative ids that stand for these tokens in any chunk, until the next call."""
        self._drawn = drawn
        return range(-1, -1 - len(drawn), -1)

    def send(self, chunks: Sequence[Chunk], arrays: Arrays, upload: Upload) -> StagedBatch:
        batch = StagedBatch(chunks, **upload.send(arrays))
        if arrays["token_ids"].min() < 0:
            ids = batch.token_ids
            ids.copy_(torch.where(ids < 0, self._drawn[(-1 - ids).clamp(min=0)], ids))
        return batch


def lay_out(chunks: Sequence[Chunk], rows: int = 0) -> Arrays:
    """The fields of a `StagedBatch`, padded to `rows`.

    If all chunks are short, the size of each array before the block tables follows from `rows`.
    A graph reads nothing after those, so it finds its inputs at the same addresses in every step.
    """
    batch = Batch.pack(chunks, _HOST)
    starts, tables = batch.starts.numpy(), batch.block_tables.numpy()
    lengths = np.diff(starts)

    def padded(column: np.ndarray, filler: int) -> np.ndarray:
        whole = np.full(max(rows, len(column)), filler, np.int64)
        whole[: len(column)] = column
        return whole

    # The last tiles of a chunk have the most keys to read, so they start first.
    tiles = [
        (first, min(first + TILE_ROWS, starts[index + 1]))
        for index in np.flatnonzero(lengths > SHORT_CHUNK)
        for first in reversed(range(starts[index], starts[index + 1], TILE_ROWS))
    ]
    return {
        "token_ids": padded(batch.token_ids.numpy(), 0),
        "positions": padded(batch.positions.numpy(), 0),
        "reaches": padded(batch.reaches.numpy(), -1),
        "slots": padded(batch.slots.numpy(), -1),
        "table_offsets": padded(np.repeat(np.arange(len(chunks)) * tables.shape[1], lengths), 0),
        "short_rows": np.flatnonzero(padded(np.repeat(lengths <= SHORT_CHUNK, lengths), True)),
        "block_tables": tables,
        "starts": starts,
        "logit_rows": batch.logit_rows.numpy(),
        "tiles": np.array(tiles, np.int64).reshape(-1, 2),
    }
