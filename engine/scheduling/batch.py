"""The tokens of one step, packed for a model."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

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
    # For the layers with a window, likewise. If it is empty, they use `blocks` too.
    window_blocks: Sequence[int] = ()
    state: int = 0  # the slot of its recurrent state
    adapter: str = ""
    long_rope: bool = False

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


class Paging(NamedTuple):
    """Where a step's tokens and their contexts lie in one pool of the KV cache."""

    slots: torch.Tensor  # [tokens] block * BLOCK_TOKENS + place in the block
    tables: torch.Tensor  # [sequences, most blocks]


@dataclass(frozen=True, slots=True)
class Batch:
    """Chunks laid one after another. The tensors are int64."""

    chunks: Sequence[Chunk]
    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    reaches: torch.Tensor  # [tokens]
    logit_rows: torch.Tensor  # the rows that need logits
    whole: Paging
    windowed: Paging  # for the layers with a window

    def paging(self, window: int | None) -> Paging:
        return self.windowed if window else self.whole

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
    states: torch.Tensor  # [sequences]

    @classmethod
    def pack(cls, chunks: Sequence[Chunk], device: torch.device) -> "PackedBatch":
        # In plain lists: on a cold CPU cache, a call into numpy costs more than these loops.
        columns = token_ids, positions, reaches, logit_rows = [list[int]() for _ in range(4)]
        for chunk in chunks:
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.end)
            reaches += chunk.reaches
            logit_rows += range(len(positions) - chunk.logit_rows, len(positions))
        columns.append([0, *accumulate(chunk.end - chunk.start for chunk in chunks)])
        columns.append([chunk.state for chunk in chunks])
        width = max(len(chunk.blocks) for chunk in chunks)
        columns += _paging(chunks, [chunk.blocks for chunk in chunks], width)
        if chunks[0].window_blocks:
            columns += _paging(chunks, [chunk.window_blocks for chunk in chunks], width)
        packed = torch.frombuffer(array("q", chain(*columns)), dtype=torch.int64).to(device)
        ids, at, reached, rows, starts, states, *paged = packed.split_with_sizes(
            [*map(len, columns)]
        )
        whole = windowed = Paging(paged[0], paged[1].view(-1, width))
        if chunks[0].window_blocks:
            windowed = Paging(paged[2], paged[3].view(-1, width))
        return cls(chunks, ids, at, reached, rows, whole, windowed, starts, states)


def _paging(
    chunks: Sequence[Chunk], lists: Sequence[Sequence[int]], width: int
) -> tuple[list[int], list[int]]:
    slots: list[int] = []
    tables: list[int] = []
    for chunk, blocks in zip(chunks, lists, strict=True):
        span = range(chunk.start, chunk.end)
        slots += (blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in span)
        tables += [*blocks, *[0] * (width - len(blocks))]
    return slots, tables
