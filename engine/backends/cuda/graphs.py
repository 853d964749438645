"""Steps as CUDA graphs, since Python takes longer to launch a kernel than it runs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.staging import SHORT_CHUNK, Layout, Shape, Stager
from tokenlane.engine.models.base import Runner
from tokenlane.engine.models.cache_spec import Capacity
from tokenlane.engine.models.decoder import DecoderRunner
from tokenlane.engine.models.probe import agree
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.step_plan import Budget

# Beyond these, the device takes longer than the launches anyway.
_MOST_SHORT_ROWS, MOST_ROWS = 512, 1024
# Up to 16 rows, a step reads the weights in the same time whatever its size.
_DECODING_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, _MOST_SHORT_ROWS, 32))
_MIXED_SIZES = (32, *range(64, MOST_ROWS, 64))


class GraphRunner(Runner):
    """Pads a step to the next bucket, and replays a graph for the layers and one for the head."""

    def __init__(
        self, model: DecoderRunner, gpu: Gpu, stager: Stager, budget: Budget, context_length: int
    ) -> None:
        """Before any sequence runs, since it writes to the first blocks of the model's cache."""
        self.description, self.cache_spec = model.description, model.cache_spec
        self._model, self._gpu, self._stager = model, gpu, stager
        self._short_sizes = _up_to(min(budget.tokens, budget.logit_rows, _MOST_SHORT_ROWS))
        self._mixed_sizes = _up_to(min(budget.tokens, MOST_ROWS), _MIXED_SIZES)
        self.most_rows = self._mixed_sizes[-1]
        self._layers: dict[tuple[int, bool], Callable[[], None]] = {}
        self._heads: dict[int, Callable[[], None]] = {}
        buckets = [
            (size, True) for size in self._mixed_sizes if min(size, context_length) > SHORT_CHUNK
        ]
        # The largest first, so that the others fit in its scratch memory.
        for bucket in sorted(buckets + [(size, False) for size in self._short_sizes], reverse=True):
            self._capture(*bucket)

    def allocate_cache(self, capacity: Capacity) -> None:
        self._layers.clear()  # They hold the old one's addresses.
        self._model.allocate_cache(capacity)

    def copy_state(self, source: int, target: int) -> None:
        self._model.copy_state(source, target)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        layout = Layout(chunks)
        rows, short_rows, tiles, logit_rows = layout.shape
        bucket = _next(self._mixed_sizes if tiles else self._short_sizes, rows), tiles > 0
        replay = self._layers.get(bucket)
        fits = max(short_rows, logit_rows) <= self._short_sizes[-1]
        if not (replay and fits) or any(_needs_images(chunk) for _, chunk in layout.with_images):
            return self._model.forward(chunks)
        head = _next(self._short_sizes, logit_rows)
        self._stager.send(layout, self._shape(*bucket, head))
        self._model.mark_rows(chunks)
        replay()
        if logit_rows:
            self._heads[head]()
        return self._logits[:logit_rows]

    def check(self, dtype: torch.dtype) -> None:
        """Each graph against an ordinary step, on other inputs than it was captured with."""
        for size, mixed in self._layers:
            length = SHORT_CHUNK + 1 if mixed else min(size, SHORT_CHUNK)
            rows = min(length, self._short_sizes[-1])
            chunks = [Chunk(0, range(1, length + 1), 0, length, range(blocks_for(length)), rows)]
            head = _next(self._short_sizes, rows) if mixed else size
            self._stager.send(Layout(chunks), self._shape(size, mixed, head))
            self._model.mark_rows(chunks)
            self._logits[:rows] = torch.nan
            self._layers[size, mixed]()
            self._heads[head]()
            if not agree(self._logits[:rows].clone(), self._model.forward(chunks), dtype):
                raise RuntimeError(f"the graph of {size} rows differs from an ordinary step")

    def _shape(self, size: int, mixed: bool, logit_rows: int) -> Shape:
        tiles = size // (SHORT_CHUNK + 1) if mixed else 0
        return Shape(size, min(size, self._short_sizes[-1]), tiles, logit_rows)

    def _capture(self, size: int, mixed: bool) -> None:
        chunks, shape = [Chunk(0, [0], 0, 1, [0], 1)], self._shape(size, mixed, size)
        self._stager.send(Layout(chunks), shape)
        batch = self._stager.batch(chunks, shape)
        self._layers[size, mixed] = self._gpu.capture(partial(self._model.run_layers, batch))
        if not mixed:
            head = partial(self._model.run_head, batch.logit_rows)
            if not self._heads:
                self._logits = head()
            self._heads[size] = self._gpu.capture(head)


def _up_to(most: int, sizes: Sequence[int] = _DECODING_SIZES) -> list[int]:
    return [size for size in sizes if size < most] + [most]


def _next(sizes: list[int], rows: int) -> int:
    """The least size that holds them, or else 0."""
    return sizes[bisect_left(sizes, rows)] if rows <= sizes[-1] else 0


def _needs_images(chunk: Chunk) -> bool:
    """Their features, or the positions that their grids give to all the tokens after them."""
    return any(placed.image.grid or placed.end > chunk.start for placed in chunk.images)
