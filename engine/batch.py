"""The tokens of one step, packed for a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from tokenlane.engine.blocks import BLOCK_TOKENS
from tokenlane.engine.vision.placed import PlacedImage


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of one sequence."""

    sequence_id: int
    history: Sequence[int]  # the whole sequence, of which [start:end] is to be computed
    start: int
    end: int
    blocks: Sequence[int]
    logit_rows: int  # how many of its last tokens need logits
    images: Sequence[PlacedImage] = ()


@dataclass(frozen=True, slots=True)
class Batch:
    """Chunks laid one after another. The tensors are int64."""

    chunks: Sequence[Chunk]
    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    reaches: torch.Tensor  # [tokens] the last position that each sees: its own, but in some images
    slots: torch.Tensor  # [tokens] block * BLOCK_TOKENS + place in the block
    starts: torch.Tensor  # [sequences + 1]
    block_tables: torch.Tensor  # [sequences, most blocks]
    logit_rows: torch.Tensor  # the rows that need logits

    @classmethod
    def pack(cls, chunks: Sequence[Chunk], device: torch.device) -> "Batch":
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int64)
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        for index, chunk in enumerate(chunks):
            tables[index, : len(chunk.blocks)] = chunk.blocks
            token_ids += chunk.history[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            logit_rows += range(len(positions) - chunk.logit_rows, len(positions))
        owners = np.repeat(np.arange(len(chunks)), np.diff(starts))
        block_index, place = np.divmod(positions, BLOCK_TOKENS)
        slots = tables[owners, block_index] * BLOCK_TOKENS + place
        reaches = np.array(positions)
        for index, chunk in enumerate(chunks):
            for placed in (x for x in chunk.images if x.image.bidirectional):
                inside = (owners == index) & (reaches >= placed.start) & (reaches < placed.end)
                reaches[inside] = placed.end - 1
        columns = (token_ids, positions, reaches, slots, starts, tables, logit_rows)
        return cls(chunks, *(torch.from_numpy(np.asarray(c, np.int64)).to(device) for c in columns))

    def image_features(self) -> Iterator[tuple[list[int], torch.Tensor]]:
        """For each image in it: its rows, and their [layers, rows, hidden] features."""
        row = 0
        for chunk in self.chunks:
            for placed in chunk.images:
                part = placed.within(chunk.start, chunk.end)
                if placed.image.features.shape[1] != len(placed.positions):
                    raise ValueError("an image's tokens and its encoding differ in number")
                if rows := [row + position - chunk.start for position in placed.positions[part]]:
                    yield rows, placed.image.features[:, part]
            row += chunk.end - chunk.start
