"""The fast path: any model that a family describes, written in the backends' operations."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenlane.engine.backends.base import Backend, Operations
from tokenlane.engine.models.base import Runner, UnsupportedModel
from tokenlane.engine.models.cache_spec import CacheSpec
from tokenlane.engine.models.description import Decoder
from tokenlane.engine.models.sublayers import LoadedSublayer, Workspace, load_sublayer
from tokenlane.engine.scheduling.batch import Batch, Chunk
from tokenlane.engine.scheduling.scheduler import Budget
from tokenlane.engine.vision.worker.placed import grid_offsets
from tokenlane.engine.weights.quantized import Matrix
from tokenlane.engine.weights.source import WeightSource
from tokenlane.engine.weights.validation import check_unused


class DecoderRunner(Runner):
    """Records the model as programs on buffers that never move. It knows no family and no file."""

    description = "the fast path"

    def __init__(
        self, decoder: Decoder, config: Any, source: WeightSource, backend: Backend, budget: Budget
    ) -> None:
        """`config` is the whole model's, of which the decoder may be one part."""
        prefix, head = _find_names(decoder, config, source)
        # Some vision towers give features to add after each of the first layers too.
        self._deep_layers = len(
            getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ())
        )
        if self._deep_layers >= len(decoder.layers):
            raise UnsupportedModel("it adds image features after its last layer")
        self._decoder, self._backend = decoder, backend
        self._inverse_frequencies = decoder.rope.inverse_frequencies.to(backend.device)
        self._space = space = Workspace(decoder, source, backend, budget.tokens)
        self._embeddings = space.linear(f"{prefix}.{decoder.embeddings}", embeddings=True)
        self._head = space.linear(head, embeddings=True) if head else self._embeddings
        self._final_norm = space.vector(f"{prefix}.{decoder.final_norm}")
        self._layers = [
            [
                load_sublayer(x, f"{prefix}.layers.{index}", space)
                for x in (layer.mixer, layer.feed_forward)
            ]
            for index, layer in enumerate(decoder.layers)
        ]
        # A model with several parts keeps its others under other prefixes.
        own = ("",) if config.get_text_config() is config else (f"{prefix}.", f"{head}.")
        check_unused((name for name in source.unread if name.startswith(own)), config)
        self.cache_spec = CacheSpec(
            tuple(mixer.cache_use for mixer, _ in self._layers if mixer.cache_use)
        )
        self._logits = space.hidden.new_empty(budget.logit_rows, decoder.vocab_size)
        self._run_head = backend.record(self._describe_head)

    def allocate_cache(self, blocks: int) -> None:
        for mixer, _ in self._layers:
            mixer.allocate_cache(blocks)
        cuts = pairwise([*range(self._deep_layers + 1), len(self._layers)])
        self._segments = [
            self._backend.record(partial(self._describe_layers, slice(*cut))) for cut in cuts
        ]

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = self._backend.stage(chunks)
        self.run_layers(batch)
        if all(chunk.logit_rows == chunk.end - chunk.start for chunk in chunks):
            return self._logits_of(sum(chunk.logit_rows for chunk in chunks))
        return self.run_head(batch.logit_rows)

    def run_layers(self, batch: Batch) -> None:
        """Up to the last layer's mixer. Without images, it never waits for a GPU."""
        hidden, tokens = self._space.hidden, len(batch.token_ids)
        hidden[:tokens] = self._backend.lookup(self._embeddings, batch.token_ids)
        self._set_angles(batch)
        images = list(batch.image_features())
        for depth, run in enumerate(self._segments):
            for image_rows, features in images:
                earlier = hidden[image_rows] if depth else 0
                hidden[image_rows] = earlier + features[depth].to(hidden.dtype)
            if not depth and self._decoder.embedding_scale != 1:
                hidden[:tokens] *= self._decoder.embedding_scale
            run(tokens, batch)

    def run_head(self, logit_rows: Tensor) -> Tensor:
        """The logits of these rows of the last batch, in a buffer that never moves."""
        rows = len(logit_rows)
        for buffer in (self._space.hidden, self._layers[-1][0].result):
            buffer[:rows] = buffer[logit_rows]
        return self._logits_of(rows)

    def _logits_of(self, rows: int) -> Tensor:
        self._run_head(rows)
        logits, scale = self._logits[:rows], self._decoder.logit_scale
        return logits if scale == 1 else logits.mul_(scale)

    def _set_angles(self, batch: Batch) -> None:
        rope, chunks, positions = self._decoder.rope, batch.chunks, batch.positions[:, None]
        if rope.axes and any(chunk.images for chunk in chunks):
            # As offsets, since only the device knows where a pending chunk lies.
            offsets = np.hstack([grid_offsets(c.images, c.start, c.end) for c in chunks])
            positions = positions + torch.from_numpy(offsets[rope.axes].T).to(positions.device)
        angles = positions * self._inverse_frequencies
        torch.mul(angles.cos(), rope.scale, out=self._space.cos[: len(angles)])
        torch.mul(angles.sin(), rope.scale, out=self._space.sin[: len(angles)])

    def _describe_layers(self, segment: slice, ops: Operations) -> None:
        for layer in self._layers[segment]:
            layer[0].begin(ops)
            if layer is not self._layers[-1]:
                _describe_rest(layer, ops)

    def _describe_head(self, ops: Operations) -> None:
        space = self._space
        # Nothing reads the last layer's result for the tokens that need no logits.
        _describe_rest(self._layers[-1], ops)
        ops.rms_norm(space.hidden, self._final_norm, self._decoder.norm_epsilon, space.normed)
        ops.linear(space.normed, self._head, self._logits)


def _describe_rest(layer: Sequence[LoadedSublayer], ops: Operations) -> None:
    """What follows the mixing of tokens."""
    mixer, feed_forward = layer
    mixer.end(ops)
    feed_forward.begin(ops)
    feed_forward.end(ops)


def _same(a: Matrix, b: Matrix) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)


def _find_names(decoder: Decoder, config: Any, source: WeightSource) -> tuple[str, str | None]:
    """The prefix of the language model's weights, and the name of its head unless that is tied."""
    ending = f".{decoder.embeddings}.weight"
    embeddings, heads = (
        [name for name in source.names if name.endswith(end)]
        for end in (ending, f"{decoder.head}.weight")
    )
    tied = any(getattr(x, "tie_word_embeddings", False) for x in (config, config.get_text_config()))
    if len(embeddings) != 1 or not (heads or tied):
        raise UnsupportedModel("its weights are not in a format or under names that it knows")
    # Like transformers, believe the weights over a config that calls them tied.
    own_head = heads and not _same(source.read_matrix(heads[0]), source.read_matrix(embeddings[0]))
    head = heads[0].removesuffix(".weight") if own_head else None
    return embeddings[0].removesuffix(ending), head
