"""The tokens of one step, packed for a model."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch

from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
from tokenlane.engine.vision.worker.placed import PlacedImage

PENDING = -1  # in place of a token id that only the device knows yet


@dataclass(slots=True)
class Chunk:
    """The next tokens of one sequence: the positions [start, end)."""

    sequence_id: int
    history: Sequence[int]  # the sequence's known tokens
    start: int
    end: int
    blocks: Sequence[int]  # The same list, which only grows, for as long as the sequence runs.
    logit_rows: int  # how many of its last tokens need logits
    images: Sequence[PlacedImage] = ()
    index: int = 0  # the sequence's row in a device's persistent arrays
    # Its first token is the last one of the step in flight, which only the device knows. It lies
    # as many positions past `start` as that step accepts draft tokens.
    pending: bool = False
    draft: Sequence[int] = ()  # its last tokens, which are speculative

    @property
    def token_ids(self) -> list[int]:
        known = (
            (PENDING,) if self.pending else self.history[self.start : self.end - len(self.draft)]
        )
        return [*known, *self.draft]

    @property
    def reaches(self) -> Sequence[int]:
        """The last position that each token sees: its own, but in some images."""
        reaches: Sequence[int] = range(self.start, self.end)
        for placed in self.images:
            if placed.image.bidirectional:
                inside = range(placed.start, placed.end)
                reaches = [placed.end - 1 if at in inside else at for at in reaches]
        return reaches


@dataclass(frozen=True, slots=True)
class Batch:
    """Chunks laid one after another. The tensors are int64."""

    chunks: Sequence[Chunk]
    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    reaches: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens] block * BLOCK_TOKENS + place in the block
    logit_rows: torch.Tensor  # the rows that need logits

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


@dataclass(frozen=True, slots=True)
class PackedBatch(Batch):
    """A batch that the host lays out whole, so none of its chunks may be pending."""

    starts: torch.Tensor  # [sequences + 1]
    block_tables: torch.Tensor  # [sequences, most blocks]

    @classmethod
    def pack(cls, chunks: Sequence[Chunk], device: torch.device) -> "PackedBatch":
        # In plain lists: on a cold CPU cache, a call into numpy costs more than these loops.
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        width = max(len(chunk.blocks) for chunk in chunks)
        columns = token_ids, positions, reaches, slots, logit_rows, tables = [
            list[int]() for _ in range(6)
        ]
        for chunk in chunks:
            span, blocks = range(chunk.start, chunk.end), chunk.blocks
            token_ids += chunk.token_ids
            positions += span
            reaches += chunk.reaches
            slots += (blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in span)
            logit_rows += range(len(positions) - chunk.logit_rows, len(positions))
            tables += [*blocks, *[0] * (width - len(blocks))]
        packed = torch.frombuffer(array("q", chain(starts, *columns)), dtype=torch.int64).to(device)
        first, *per_token, rows, flat = packed.split_with_sizes([len(starts), *map(len, columns)])
        ids, at, reached, stored = per_token
        return cls(chunks, ids, at, reached, stored, rows, first, flat.view(len(chunks), width))
