"""The fast path: any model that a family describes, written in the backends' operations."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.backends.base import Backend, Operations
from tokenlane.engine.models.base import Runner, UnsupportedModel
from tokenlane.engine.models.cache_spec import CacheSpec, Capacity, FixedState
from tokenlane.engine.models.description import Decoder
from tokenlane.engine.models.inputs import Angles, LoadedLayerEmbeddings, write_by_row
from tokenlane.engine.models.sublayers import load_part
from tokenlane.engine.models.sublayers.workspace import Workspace
from tokenlane.engine.scheduling.batch import Batch, Chunk
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.weights.adapters import Adapter
from tokenlane.engine.weights.lookup import TensorLookup
from tokenlane.engine.weights.quantized import Matrix
from tokenlane.engine.weights.source import WeightSource
from tokenlane.engine.weights.validation import check_unused


class DecoderRunner(Runner):
    """Records the model as programs on buffers that never move. It knows no family and no file."""

    description = "the fast path"

    def __init__(
        self,
        decoder: Decoder,
        config: Any,
        source: WeightSource,
        backend: Backend,
        budget: Budget,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        """`config` is the whole model's, of which the decoder may be one part."""
        prefix, head = _find_names(decoder, config, source)
        self._decoder, self._backend = decoder, backend
        # Some vision towers give features to add after each of the first layers too.
        deep = len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))
        if deep >= len(decoder.layers):
            raise UnsupportedModel("it adds image features after its last layer")
        lookup = TensorLookup(source, decoder.stored_as)
        self._space = space = Workspace(decoder, lookup, prefix, backend, budget.rows, adapters)
        self._embeddings = backend.pack_embeddings(*lookup.linear(prefix, decoder.embeddings))
        self._head = backend.pack_embeddings(*lookup.linear("", head)) if head else self._embeddings
        self._final_norm, described = space.norm(None, decoder.final_norm), decoder.layer_embeddings
        self._layer_embeddings = described and LoadedLayerEmbeddings(described, space)
        self._parts = [
            load_part(x, i, space) for i, layer in enumerate(decoder.layers) for x in layer
        ]
        self._angles = [Angles(rope, *buffers) for rope, buffers in space.angles.items()]
        self._adapters = {adapter.name: index for index, adapter in enumerate(adapters)}
        for adapter in adapters:
            adapter.check_unused()
        # A model with several parts keeps its others under other prefixes.
        own = ("",) if config.get_text_config() is config else (f"{prefix}.", f"{head}.")
        ignored = tuple(f"{prefix}.{name}" for name in decoder.ignored)
        check_unused(
            (x for x in source.unread if x.startswith(own) and not x.startswith(ignored)), config
        )
        self.cache_spec = CacheSpec(
            tuple(part.cache_use for part in self._parts if part.cache_use),
            rolls_back=not any(isinstance(part.cache_use, FixedState) for part in self._parts),
            switch_length=next((x.rope.long[0] for x in self._angles if x.rope.long), None),
        )
        # Nothing reads what follows the last mixing of tokens, for those that need no logits.
        self._last, mixed = [
            (i, x.mixed) for i, x in enumerate(self._parts) if x.mixed is not None
        ][-1]
        self._carried = [space.hidden, mixed, *[space.chosen_adapters] * bool(adapters)]
        self._carried += [self._layer_embeddings.result] if self._layer_embeddings else []
        self._cuts = [sum(map(len, decoder.layers[:n])) for n in range(deep + 1)] + [self._last + 1]
        self._logits = space.hidden.new_empty(budget.logit_rows, decoder.vocab_size)
        self._run_head = backend.record(self._describe_head)

    def allocate_cache(self, capacity: Capacity) -> None:
        for part in self._parts:
            part.allocate_cache(capacity)
        self._segments = [
            self._backend.record(partial(self._describe_parts, *cut))
            for cut in pairwise(self._cuts)
        ]

    def copy_state(self, source: int, target: int) -> None:
        for states in (each for part in self._parts for each in part.states):
            states[target] = states[source]

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = self._backend.stage(chunks)
        self.mark_rows(chunks)
        self.run_layers(batch)
        if all(chunk.logit_rows == chunk.end - chunk.start for chunk in chunks):
            return self._logits_of(sum(chunk.logit_rows for chunk in chunks))
        return self.run_head(batch.logit_rows)

    def mark_rows(self, chunks: Sequence[Chunk]) -> None:
        """Before `run_layers`: what only the host knows of each row."""
        if self._adapters:
            chosen = [self._adapters[chunk.adapter] if chunk.adapter else -1 for chunk in chunks]
            write_by_row(self._space.chosen_adapters, chunks, chosen)
        for angles in self._angles:
            angles.mark_rows(chunks)

    def run_layers(self, batch: Batch) -> None:
        """Up to the last mixing of tokens. Without images, it never waits for a GPU."""
        hidden, tokens = self._space.hidden, len(batch.token_ids)
        images = list(batch.image_features())
        self._embed(batch.token_ids, images)
        for angles in self._angles:
            angles.fill(batch)
        for depth, run in enumerate(self._segments):
            for image_rows, features in images if depth else ():
                hidden[image_rows] += features[depth].to(hidden.dtype)
            run(tokens, batch)

    def run_head(self, logit_rows: Tensor) -> Tensor:
        """The logits of these rows of the last batch, in a buffer that never moves."""
        rows = len(logit_rows)
        for buffer in self._carried:
            buffer[:rows] = buffer[logit_rows]
        return self._logits_of(rows)

    def _embed(self, ids: Tensor, images: Sequence[tuple[list[int], Tensor]]) -> None:
        decoder, hidden = self._decoder, self._space.hidden[: len(ids)]
        for image_rows, _ in images:
            ids = ids.index_fill(0, ids.new_tensor(image_rows), decoder.image_stand_in)
        hidden.copy_(self._backend.lookup(self._embeddings, ids))
        if decoder.embedding_scale != 1:
            hidden *= decoder.embedding_scale
        for image_rows, features in images:
            scale = decoder.embedding_scale if decoder.scales_images else 1
            hidden[image_rows] = features[0].to(hidden.dtype) * scale
        if self._layer_embeddings:
            self._layer_embeddings.look_up(ids)

    def _logits_of(self, rows: int) -> Tensor:
        self._run_head(rows)
        logits, scale, cap = self._logits[:rows], self._decoder.logit_scale, self._decoder.logit_cap
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)

    def _describe_parts(self, start: int, end: int, ops: Operations) -> None:
        if not start and self._layer_embeddings:
            self._layer_embeddings.add_projection(ops)
        for index in range(start, end):
            self._parts[index].begin(ops)
            if index != self._last:
                self._parts[index].end(ops)

    def _describe_head(self, ops: Operations) -> None:
        space, normed = self._space, self._space.buffer("normed", self._decoder.hidden_size)
        self._parts[self._last].end(ops)
        self._describe_parts(self._last + 1, len(self._parts), ops)
        space.normalize(ops, space.hidden, self._final_norm, normed)
        ops.linear(normed, self._head, self._logits)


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
