"""A step's batch as the device gets it. Block tables stay there, and only new blocks are sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.kernels.batch import prepare_batch
from tokenlane.engine.backends.cuda.transfer import Upload
from tokenlane.engine.scheduling.batch import PENDING, Batch, Chunk, Paging

# Each token of a chunk up to this long attends on its own, as in decoding. That covers drafts.
SHORT_CHUNK = 16
TILE_ROWS = 128  # Longer chunks attend in tiles.

_ARRAYS = 9  # those of a `StagedBatch`, but for its block tables and its spans
_ALIGNMENT = 16  # Triton would compile another kernel for an address or a size with less.


@dataclass(frozen=True, slots=True)
class StagedBatch(Batch):
    """With the plan of its attention. Padding has -1 for a slot or a row, and empty tiles.

    Its block tables are int32, with a row for each `Chunk.index`.
    """

    table_offsets: Tensor  # [tokens] where its sequence's blocks begin in the flattened tables
    short_rows: Tensor  # the rows of short chunks
    tiles: Tensor  # [tiles, 2] the first row and the end of each
    spans: Tensor  # for the recurrent kernels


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

    def spans(self, count: int) -> list[int]:
        """As the recurrent kernels take them, padded to `count`."""
        spans, row = list[int](), 0
        for chunk in self.chunks:
            spans += (row, row := row + chunk.end - chunk.start, chunk.state, int(chunk.start > 0))
        return spans + [0] * (4 * count - len(spans))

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
        # Those of the layers with a window follow the others.
        self._tables = torch.zeros(2 * sequences, blocks, dtype=torch.int32, device=gpu.device)
        self._spans = self._tables.new_zeros(sequences, 4)
        self.windowed = self.recurrent = False  # whether the model needs those, and the spans
        # For each sequence's last step: its last token, and how many draft tokens it accepted.
        self.results = torch.zeros(sequences, 2, dtype=torch.int32, device=gpu.device)
        self._upload = Upload(gpu, torch.int32)
        self._held: list[Sequence[int]] = [()] * (2 * sequences)  # whose blocks each table has
        self._held_counts = [0] * (2 * sequences)
        self._allocate(rows)

    def stage(self, chunks: Sequence[Chunk]) -> StagedBatch:
        layout = Layout(chunks)
        self.send(layout, layout.shape)
        return self.batch(chunks, layout.shape)

    def send(self, layout: Layout, shape: Shape) -> None:
        """Padded to `shape`."""
        if shape.rows > self._arrays.shape[1]:  # An image may stretch a step.
            self._allocate(shape.rows)
        lists = [(chunk.index, chunk.blocks) for chunk in layout.chunks]
        second = len(self.results) * self.windowed
        if second:
            lists += [(second + x.index, x.window_blocks or x.blocks) for x in layout.chunks]
        places, blocks = self._new_blocks(lists)
        spans = layout.spans(min(shape.rows, len(self._spans))) if self.recurrent else []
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
            *layout.tiles, *[0, 0] * (shape.tiles - own.tiles), *spans,
        ]  # fmt: skip
        on_device = self._upload.send(sent)
        prepare_batch(
            on_device, self._tables, self.results, self._arrays, second, len(blocks), *shape
        )
        if spans:
            self._spans.view(-1)[: len(spans)] = on_device[len(sent) - len(spans) : len(sent)]

    def batch(self, chunks: Sequence[Chunk], shape: Shape) -> StagedBatch:
        """Views of what was sent last, and of whatever is sent later."""
        ids, positions, reaches, slots, offsets = self._arrays[:5, : shape.rows]
        logit_rows, short_rows, tiles, window_slots = self._arrays[5:]
        whole, windowed = self._tables.chunk(2)
        return StagedBatch(
            chunks, ids, positions, reaches, logit_rows[: shape.logit_rows], Paging(slots, whole),
            Paging(window_slots[: shape.rows], windowed if self.windowed else whole), offsets,
            short_rows[: shape.short_rows], tiles[: 2 * shape.tiles].view(-1, 2),
            self._spans[: shape.rows],
        )  # fmt: skip

    def _new_blocks(
        self, lists: Sequence[tuple[int, Sequence[int]]]
    ) -> tuple[list[int], list[int]]:
        """Of each table's list: where they go in the flattened tables, and their numbers."""
        places: list[int] = []
        new: list[int] = []
        held, counts, width = self._held, self._held_counts, self._tables.shape[1]
        for index, blocks in lists:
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
