"""The tokens of one step, packed for a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from tokenlane.engine.blocks import BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of one sequence."""

    sequence_id: int
    history: Sequence[int]  # the whole sequence, of which [start:end] is to be computed
    start: int
    end: int
    blocks: Sequence[int]
    logit_rows: int  # how many of its last tokens need logits


@dataclass(frozen=True, slots=True)
class Batch:
    """Chunks laid one after another. The tensors are int64."""

    chunks: Sequence[Chunk]
    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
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
        columns = (token_ids, positions, slots, starts, tables, logit_rows)
        return cls(chunks, *(torch.from_numpy(np.asarray(c, np.int64)).to(device) for c in columns))
