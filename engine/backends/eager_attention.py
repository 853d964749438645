"""Paged attention in plain torch."""

import torch
from torch import Tensor

from tokenlane.engine.backends.operands import LayerCache
from tokenlane.engine.scheduling.batch import Chunk, PackedBatch
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS

_MOST_SCORES = 1 << 24  # at a time


def attend(q: Tensor, cache: LayerCache, batch: PackedBatch, out: Tensor) -> None:
    """The step's keys and values must be in the cache."""
    spec = cache.spec
    reaches = batch.positions if spec.causal else batch.reaches
    queries = q.unflatten(1, (spec.kv_heads, -1, spec.key_size))
    heads, row = q.shape[1] // spec.key_size, 0
    for chunk, table in zip(batch.chunks, batch.paging(spec.window).tables, strict=True):
        for start, end in _pieces(chunk, heads):
            rows = slice(row, row := row + end - start)
            span = (start, chunk.end if chunk.images else end)
            out[rows] = _attend(queries[rows], reaches[rows], cache, table, *span).flatten(1)


def _pieces(chunk: Chunk, heads: int) -> list[tuple[int, int]]:
    stride = max(_MOST_SCORES // (heads * chunk.end), 1)
    return [(at, min(at + stride, chunk.end)) for at in range(chunk.start, chunk.end, stride)]


def _attend(
    queries: Tensor, reaches: Tensor, cache: LayerCache, table: Tensor, start: int, end: int
) -> Tensor:
    """queries: [tokens, kv heads, group, key size], from `start` on. None sees as far as `end`."""
    spec = cache.spec
    first_block = max(start + 1 - spec.window, 0) // BLOCK_TOKENS if spec.window else 0
    first = first_block * BLOCK_TOKENS
    blocks = table[first_block : (end - 1) // BLOCK_TOKENS + 1]
    keys = cache.keys[blocks].flatten(0, 1)[: end - first]
    values = cache.values[blocks].flatten(0, 1)[: end - first]

    scores = torch.einsum("qhgd,khd->hgqk", queries.float() * spec.scale, keys.float())
    if spec.soft_cap:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    positions = torch.arange(first, end, device=queries.device)
    distance = positions[start - first :][: len(queries), None] - positions
    scores.masked_fill_(
        (positions > reaches[:, None]) | (distance >= (spec.window or end)), -torch.inf
    )
    if spec.sinks is not None:
        sinks = spec.sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat((scores, sinks), dim=-1)
    weights = scores.softmax(-1)[..., : end - first].to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values)
