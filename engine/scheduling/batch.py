"""The tokens of one step, packed for a model."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch

from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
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
        # In plain lists: on a cold CPU cache, a call into numpy costs more than these loops.
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        width = max(len(chunk.blocks) for chunk in chunks)
        columns = token_ids, positions, reaches, slots, logit_rows, tables = [
            list[int]() for _ in range(6)
        ]
        for chunk in chunks:
            span, blocks = range(chunk.start, chunk.end), chunk.blocks
            token_ids += chunk.history[chunk.start : chunk.end]
            positions += span
            reaches += _reaches(chunk)
            slots += (blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in span)
            logit_rows += range(len(positions) - chunk.logit_rows, len(positions))
            tables += [*blocks, *[0] * (width - len(blocks))]
        packed = torch.frombuffer(array("q", chain(starts, *columns)), dtype=torch.int64).to(device)
        first, *per_token, rows, flat = packed.split_with_sizes([len(starts), *map(len, columns)])
        ids, at, reached, stored = per_token
        return cls(chunks, ids, at, reached, stored, first, flat.view(len(chunks), width), rows)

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


def _reaches(chunk: Chunk) -> Sequence[int]:
    reaches: Sequence[int] = range(chunk.start, chunk.end)
    for placed in chunk.images:
        if placed.image.bidirectional:
            reaches = [placed.end - 1 if placed.start <= at < placed.end else at for at in reaches]
    return reaches
