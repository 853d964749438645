"""Attention over keys and values in the scheduler's blocks."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenlane.engine.backends.base import Operations
from tokenlane.engine.backends.operands import SIGMOID, AttentionSpec
from tokenlane.engine.models.cache_spec import Capacity, KeysAndValues
from tokenlane.engine.models.description import Attention
from tokenlane.engine.models.sublayers.base import PlainSublayer
from tokenlane.engine.models.sublayers.workspace import Workspace


class LoadedAttention(PlainSublayer):
    """Its buffer has the queries, keys, values and gates, of which some may have no columns."""

    def __init__(self, sublayer: Attention, layer: int, space: Workspace) -> None:
        super().__init__(sublayer, layer, space)
        self._sublayer, self._layer, size = sublayer, layer, sublayer.head_size
        queries = sublayer.heads * size
        keys = sublayer.kv_heads * size if sublayer.shares_with is None else 0
        widths = (queries, keys, keys, queries * sublayer.gated)
        whole = space.buffer("qkv", sum(widths))
        self._projected = whole[:, : queries + keys] if sublayer.keys_are_values else whole
        self._rotated, self._parts = whole[:, : queries + keys], whole.split_with_sizes(widths, 1)
        self._angles = sublayer.rope and space.angles_of(sublayer.rope)
        self._qk_norms = [space.norm(layer, name) for name in sublayer.qk_norms]
        self._ones = torch.ones(size, dtype=whole.dtype, device=whole.device)
        self._spec = AttentionSpec(
            kv_heads=sublayer.kv_heads,
            key_size=size,
            value_size=size,
            scale=sublayer.scale,
            window=sublayer.window,
            sinks=space.vector(layer, sublayer.sinks) if sublayer.sinks else None,
            causal=sublayer.causal,
        )
        self.result = self.mixed = space.buffer("attended", queries)
        if keys:
            bytes_per_token = space.backend.cache_bytes_per_token(self._spec)
            self.cache_use = KeysAndValues(bytes_per_token, sublayer.window)

    def allocate_cache(self, capacity: Capacity) -> None:
        space, owner = self._space, self._sublayer.shares_with
        space.caches[self._layer] = (
            space.backend.allocate_cache(self._spec, capacity.blocks_of(self._spec.window))
            if owner is None
            else replace(space.caches[owner], spec=self._spec)
        )

    def _compute(self, ops: Operations, x: Tensor) -> None:
        sublayer, space, (q, k, v, gates) = self._sublayer, self._space, self._parts
        self._inputs(ops, x, self._projected)
        if sublayer.norms_values and self.cache_use:
            space.normalize(ops, k if sublayer.keys_are_values else v, self._ones, v)
        for heads, weight in zip((q, k), self._qk_norms, strict=False):
            space.normalize(ops, heads, weight, heads)
        if self._angles:
            ops.rotate(self._rotated, sublayer.head_size, *self._angles)
        keys, values = (k, v) if self.cache_use else (None, None)
        ops.attend(q, keys, values, space.caches[self._layer], self.result)
        if sublayer.gated:
            ops.activate(gates, SIGMOID, self.result, self.result)
