"""What a step's tokens bring to a decoder's first layer: their embeddings and their angles."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenlane.engine.backends.base import Operations
from tokenlane.engine.models.description import LayerEmbeddings, Rope
from tokenlane.engine.models.sublayers.workspace import Workspace
from tokenlane.engine.scheduling.batch import Batch, Chunk
from tokenlane.engine.vision.worker.placed import grid_offsets


class Angles:
    """Fills the cosines and sines of one RoPE."""

    def __init__(self, rope: Rope, cos: Tensor, sin: Tensor) -> None:
        self.rope, self._cos, self._sin = rope, cos, sin
        self._frequencies = rope.inverse_frequencies.to(cos.device)
        if rope.long:
            self._short_and_long = torch.stack((self._frequencies, rope.long[1].to(cos.device)))
            self._is_long = torch.zeros(len(cos), dtype=torch.int64, device=cos.device)

    def mark_rows(self, chunks: Sequence[Chunk]) -> None:
        if self.rope.long:
            write_by_row(self._is_long, chunks, [chunk.long_rope for chunk in chunks])

    def fill(self, batch: Batch) -> None:
        rope, chunks, positions = self.rope, batch.chunks, batch.positions[:, None]
        if rope.axes and any(chunk.images for chunk in chunks):
            # As offsets, since only the device knows where a pending chunk lies.
            offsets = np.hstack([grid_offsets(c.images, c.start, c.end) for c in chunks])
            positions = positions + torch.from_numpy(offsets[rope.axes].T).to(positions.device)
        rows = len(positions)
        frequencies = self._short_and_long[self._is_long[:rows]] if rope.long else self._frequencies
        angles = positions * frequencies
        torch.mul(angles.cos(), rope.scale, out=self._cos[:rows])
        torch.mul(angles.sin(), rope.scale, out=self._sin[:rows])


class LoadedLayerEmbeddings:
    """Fills the workspace's layer inputs with (scaled embedding + normalized projection) / √2."""

    def __init__(self, described: LayerEmbeddings, space: Workspace) -> None:
        self._space, self._scale = space, (described.width / 2) ** 0.5
        table, _ = space.lookup.linear(space.module(None), described.table)
        self._table = space.backend.pack_embeddings(table)
        self._projection = space.projection(None, described.projection)
        self._norm = space.norm(None, described.norm)
        self.result = space.layer_inputs().flatten(1)

    def look_up(self, ids: Tensor) -> None:
        self.result[: len(ids)].copy_(self._space.backend.lookup(self._table, ids)).mul_(
            self._scale
        )

    def add_projection(self, ops: Operations) -> None:
        space, decoder = self._space, self._space.decoder
        self._projection(
            ops, space.hidden, projected := space.buffer("projected", self.result.shape[1])
        )
        # The model divides by √hidden_size first, which matters only to the epsilon.
        ops.rms_norm(projected, self._norm, decoder.norm_epsilon * decoder.hidden_size, projected)
        ops.add(projected, 0.5**0.5, self.result)


def write_by_row(buffer: Tensor, chunks: Sequence[Chunk], values: Sequence[int]) -> None:
    """Each chunk's value to all its rows."""
    rows = [
        x for chunk, x in zip(chunks, values, strict=True) for _ in range(chunk.start, chunk.end)
    ]
    buffer[: len(rows)].copy_(torch.tensor(rows), non_blocking=True)
