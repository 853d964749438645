"""A step's batch as the device gets it. Block tables stay there, and only new blocks are sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.kernels.batch import prepare_batch
from tokenlane.engine.backends.cuda.transfer import Upload
from tokenlane.engine.scheduling.batch import PENDING, Batch, Chunk

# Each token of a chunk up to this long attends on its own, as in decoding. That covers drafts.
SHORT_CHUNK = 16
TILE_ROWS = 128  # Longer chunks attend in tiles.

_ARRAYS = 8  # those of a `StagedBatch`, but for its block tables
_ALIGNMENT = 16  # Triton would compile another kernel for an address or a size with less.


@dataclass(frozen=True, slots=True)
class StagedBatch(Batch):
    """With the plan of its attention. Padding has -1 for a slot or a row, and empty tiles."""

    table_offsets: Tensor  # [tokens] where its sequence's blocks begin in the flattened tables
    short_rows: Tensor  # the rows of short chunks
    tiles: Tensor  # [tiles, 2] the first row and the end of each
    block_tables: Tensor  # int32 [sequences, most blocks], by `Chunk.index`


class Shape(NamedTuple):
    """The lengths of a batch's arrays, which decide what kernels it launches."""

    rows: int
    short_rows: int
    tiles: int
    logit_rows: int


class Layout:
    """The rows of a step, as far as the host knows them."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.owners: list[int] = []  # twice the chunk's index, and 1 more if it is pending
        self.short_rows: list[int] = []
        self.tiles: list[int] = []
        self.logit_rows: list[int] = []
        self.with_images: list[tuple[int, Chunk]] = []  # each after its first row
        for chunk in chunks:
            row = len(self.positions)
            if chunk.images:
                self.with_images.append((row, chunk))
            if chunk.pending and not chunk.draft:  # nearly all of them, so it is worth a short cut
                self.token_ids.append(PENDING)
                self.positions.append(chunk.start)
                self.owners.append(2 * chunk.index + 1)
                self.short_rows.append(row)
                self.logit_rows.append(row)
            else:
                self._add(chunk, row, row + chunk.end - chunk.start)
        counts = len(self.positions), len(self.short_rows), len(self.tiles) // 2
        self.shape = Shape(*counts, len(self.logit_rows))

    def _add(self, chunk: Chunk, first: int, end: int) -> None:
        self.token_ids += chunk.token_ids
        self.positions += range(chunk.start, chunk.end)
        self.owners += [2 * chunk.index + chunk.pending] * (end - first)
        self.logit_rows += range(end - chunk.logit_rows, end)
        if end - first <= SHORT_CHUNK:
            self.short_rows += range(first, end)
            return
        # The last tiles of a chunk have the most keys to read, so they start first.
        for row in reversed(range(first, end, TILE_ROWS)):
            self.tiles += (row, min(row + TILE_ROWS, end))


class Stager:
    """Sends batches into arrays that move only if a batch has more rows than `rows`."""

    def __init__(self, gpu: Gpu, sequences: int, blocks: int, rows: int) -> None:
        """`blocks`: the most that one sequence has."""
        self._tables = torch.zeros(sequences, blocks, dtype=torch.int32, device=gpu.device)
        # For each sequence's last step: its last token, and how many draft tokens it accepted.
        self.results = torch.zeros(sequences, 2, dtype=torch.int32, device=gpu.device)
        self._upload = Upload(gpu, torch.int32)
        self._held: list[Sequence[int]] = [()] * sequences  # whose blocks each table has
        self._held_counts = [0] * sequences
        self._allocate(rows)

    def stage(self, chunks: Sequence[Chunk]) -> StagedBatch:
        layout = Layout(chunks)
        self.send(layout, layout.shape)
        return self.batch(chunks, layout.shape)

    def send(self, layout: Layout, shape: Shape) -> None:
        """Padded to `shape`."""
        if shape.rows > self._arrays.shape[1]:  # An image may stretch a step.
            self._allocate(shape.rows)
        places, blocks = self._new_blocks(layout.chunks)
        own, zeros = layout.shape, [0] * (shape.rows - layout.shape.rows)
        reaches = layout.positions.copy()
        for row, chunk in layout.with_images:
            reaches[row : row + chunk.end - chunk.start] = chunk.reaches
        sent = [
            *places, *blocks,
            *layout.token_ids, *zeros, *layout.positions, *zeros, *reaches, *zeros,
            *layout.owners, *[-1] * len(zeros),
            *layout.logit_rows, *[0] * (shape.logit_rows - own.logit_rows),
            *layout.short_rows, *[-1] * (shape.short_rows - own.short_rows),
            *layout.tiles, *[0, 0] * (shape.tiles - own.tiles),
        ]  # fmt: skip
        on_device = self._upload.send(sent)
        prepare_batch(on_device, self._tables, self.results, self._arrays, len(blocks), *shape)

    def batch(self, chunks: Sequence[Chunk], shape: Shape) -> StagedBatch:
        """Views of what was sent last, and of whatever is sent later."""
        ids, positions, reaches, slots, offsets = self._arrays[:5, : shape.rows]
        logit_rows, short_rows, tiles = self._arrays[5:]
        return StagedBatch(
            chunks, ids, positions, reaches, slots, logit_rows[: shape.logit_rows], offsets,
            short_rows[: shape.short_rows], tiles[: 2 * shape.tiles].view(-1, 2), self._tables,
        )  # fmt: skip

    def _new_blocks(self, chunks: Sequence[Chunk]) -> tuple[list[int], list[int]]:
        """Where they go in the flattened tables, and their numbers."""
        places: list[int] = []
        new: list[int] = []
        held, counts, width = self._held, self._held_counts, self._tables.shape[1]
        for chunk in chunks:
            index, blocks = chunk.index, chunk.blocks
            known = counts[index] if held[index] is blocks else 0
            if known < len(blocks):
                if len(blocks) > width:  # On the device it would spoil another sequence's table.
                    raise ValueError("a sequence is longer than the context")
                places += range(index * width + known, index * width + len(blocks))
                new += blocks[known:]
                held[index], counts[index] = blocks, len(blocks)
        return places, new

    def _allocate(self, rows: int) -> None:
        shape = (_ARRAYS, rows + -rows % _ALIGNMENT)
        self._arrays = self._tables.new_zeros(shape, dtype=torch.int64)
