"""An image in the worker, and where it stands in a sequence."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tokenlane.engine.local.messages import Array


def as_tensors(arrays: dict[str, Array]) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(np.frombuffer(x.data, x.dtype).reshape(x.shape).copy())
        for name, x in arrays.items()
    }


@dataclass(eq=False)
class EncodedImage:
    """Shared by all the sequences that show it. Its features come as `pending` empties."""

    key: bytes
    pending: list[dict[str, Tensor]]  # the inputs of each call of the encoder that is still to come
    grid: tuple[int, int] | None  # its tokens' rows and columns, where positions depend on them
    bidirectional: bool
    # [layers, tokens, hidden]: the input embeddings, then what is added after each early layer.
    features: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """One showing of an image in one sequence."""

    image: EncodedImage
    positions: list[int]  # of its tokens in the sequence

    @property
    def start(self) -> int:
        return self.positions[0]

    @property
    def end(self) -> int:
        return self.positions[-1] + 1

    def within(self, start: int, end: int) -> slice:
        """Which of its tokens stand in that stretch."""
        return slice(bisect_left(self.positions, start), bisect_left(self.positions, end))


def grid_offsets(images: Sequence[PlacedImage], start: int, end: int) -> np.ndarray:
    """[3, tokens]: time, row and column, less the position. An image counts by its longer side."""
    places = np.arange(start, end)
    positions, saved = np.tile(places, (3, 1)), 0
    for placed in images:
        assert placed.image.grid is not None
        inside = (places >= placed.start) & (places < placed.end)
        row, column = np.divmod(places[inside] - placed.start, placed.image.grid[1])
        positions[:, inside] = placed.start - saved + np.stack([0 * row, row, column])
        saved += len(placed.positions) - max(placed.image.grid)
        positions[:, places >= placed.end] = places[places >= placed.end] - saved
    return positions - places
