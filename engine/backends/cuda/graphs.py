"""Decoding steps as CUDA graphs, since Python takes longer to launch a kernel than it runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.backend import GpuBackend
from tokenlane.engine.backends.cuda.staging import SHORT_CHUNK, StagedBatch, lay_out
from tokenlane.engine.backends.cuda.transfer import Upload
from tokenlane.engine.models.base import Runner
from tokenlane.engine.models.llama import LlamaRunner
from tokenlane.engine.models.probe import agree
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.scheduler import Budget

_MOST_ROWS = 512  # Beyond this, the device takes longer than the launches anyway.
_INDEXES_PER_ROW = 16  # room for each array of a batch but its block tables, and for their gaps


def _bucket_sizes(most: int) -> list[int]:
    """Up to 16 rows, a step reads the weights in the same time whatever its size."""
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, most, 32))
    return [size for size in sizes if size < most] + [most]


class GraphRunner(Runner):
    """Pads a step of short chunks to the next bucket, and replays that bucket's graph."""

    def __init__(
        self, model: LlamaRunner, backend: GpuBackend, budget: Budget, context_length: int
    ) -> None:
        """Before any sequence runs, since it writes to the first block of the model's cache."""
        self.description = model.description
        self._model, self._backend = model, backend
        self.most_rows = min(budget.tokens, budget.logit_rows, _MOST_ROWS)
        tables = min(budget.sequences, self.most_rows) * blocks_for(context_length)
        self._upload = Upload(backend.gpu, 8 * (tables + _INDEXES_PER_ROW * (self.most_rows + 1)))
        # The largest first, so that the others fit in its scratch memory.
        self._graphs = {size: self._capture(size) for size in _bucket_sizes(self.most_rows)[::-1]}
        for size in self._graphs:
            self._check(size)

    @property
    def cache_bytes_per_token(self) -> int:
        return self._model.cache_bytes_per_token

    def allocate_cache(self, blocks: int) -> None:
        self._graphs.clear()  # They hold the old one's addresses.
        self._model.allocate_cache(blocks)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        lengths = [chunk.end - chunk.start for chunk in chunks]
        rows = sum(lengths)
        size = min((size for size in self._graphs if size >= rows), default=0)
        if not size or max(lengths) > SHORT_CHUNK or any(map(_needs_images, chunks)):
            return self._model.forward(chunks)
        if not self._upload.fits(arrays := lay_out(chunks, size)):
            return self._model.forward(chunks)
        batch = self._backend.stager.send(chunks, arrays, self._upload)
        replay, logits = self._graphs[size]
        replay()
        return logits[slice(rows) if len(batch.logit_rows) == rows else batch.logit_rows].float()

    def _capture(self, size: int) -> tuple[Callable[[], None], Tensor]:
        chunks = [Chunk(0, [0], 0, 1, [0], 1)]
        staged = self._backend.stager.send(chunks, lay_out(chunks, size), self._upload)
        batch: StagedBatch = replace(staged, logit_rows=staged.short_rows)  # every row
        logits = self._model.run(batch)
        return self._backend.gpu.capture(lambda: self._model.run(batch)), logits

    def _check(self, size: int) -> None:
        """On other inputs than the graph was captured with."""
        length = min(size, SHORT_CHUNK)
        chunks = [Chunk(0, range(1, length + 1), 0, length, [0], length)]
        self._backend.stager.send(chunks, lay_out(chunks, size), self._upload)
        replay, logits = self._graphs[size]
        logits.fill_(torch.nan)
        replay()
        replayed = logits[:length].clone()
        if not agree(replayed, self._model.forward(chunks), self._backend.dtype):
            raise RuntimeError(f"the graph of {size} rows differs from an ordinary step")


def _needs_images(chunk: Chunk) -> bool:
    """Their features, or the positions that their grids give to all the tokens after them."""
    return any(placed.image.grid or placed.end > chunk.start for placed in chunk.images)
