"""Whisper's forward passes, over the layers of transformers' model.

The decoder's pass is written out, so that windows at different positions share a batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokenlane.pipeline.audio.window import SAMPLE_RATE


@dataclass
class WindowCache:
    """One window's state in each decoder layer. A lower `length` forgets tokens."""

    sound: list[tuple[Tensor, Tensor]]  # keys and values [1, heads, frames, head size]
    text: Tensor  # [layers, keys and values, 1, heads, positions, head size]
    queries: dict[int, Tensor]  # into the sound, of the layers that align: as a layer's keys
    length: int = 0


class Whisper:
    """`aligning` lists, by layer, the heads whose attention follows the speech."""

    def __init__(self, model: Any, extractor: Any, aligning: dict[int, list[int]]) -> None:
        self._model, self._extractor, self._aligning = model, extractor, aligning
        self._decoder = model.model.decoder
        self._heads = model.config.decoder_attention_heads
        self.positions: int = model.config.max_target_positions

    def encode(self, samples: bytes) -> WindowCache:
        model, layers = self._model, self._decoder.layers
        features = self._extractor(
            np.frombuffer(samples, np.float32), sampling_rate=SAMPLE_RATE, return_tensors="pt"
        ).input_features
        heard = model.model.encoder(features.to(model.device, model.dtype)).last_hidden_state[0]
        sound = [
            (self._split(x.k_proj(heard)).contiguous(), self._split(x.v_proj(heard)).contiguous())
            for x in (layer.encoder_attn for layer in layers)
        ]
        shape = (1, self._heads, self.positions, heard.shape[1] // self._heads)
        queries = {index: heard.new_empty(shape) for index in self._aligning}
        return WindowCache(sound, heard.new_empty(len(layers), 2, *shape), queries)

    def decode(self, batch: Sequence[tuple[WindowCache, list[int]]]) -> Tensor:
        """The logits after each one's tokens, fp32 [windows, vocabulary] on the CPU.

        Several tokens can be given only to an empty cache.
        """
        decoder, device = self._decoder, self._model.device
        caches, counts = [cache for cache, _ in batch], [len(ids) for _, ids in batch]
        tokens = torch.tensor([token for _, ids in batch for token in ids], device=device)
        places = [cache.length + i for cache, ids in batch for i in range(len(ids))]
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[places]
        for index, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            projected = (
                each(normed).split(counts) for each in (own.q_proj, own.k_proj, own.v_proj)
            )
            rows = [
                self._attend_to_text(index, *row) for row in zip(caches, *projected, strict=True)
            ]
            x = x + own.out_proj(torch.cat(rows))
            cross = layer.encoder_attn
            queries = cross.q_proj(layer.encoder_attn_layer_norm(x)).split(counts)
            rows = [self._attend_to_sound(index, *row) for row in zip(caches, queries, strict=True)]
            x = x + cross.out_proj(torch.cat(rows))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        last = x[[end - 1 for end in accumulate(counts)]]
        logits: Tensor = self._model.proj_out(decoder.layer_norm(last)).float().cpu()
        for cache, count in zip(caches, counts, strict=True):
            cache.length += count
        return logits

    def attention(self, cache: WindowCache, tokens: slice, frames: int) -> Iterator[Tensor]:
        """Of each aligning head to the sound's first frames: fp32 [tokens, frames]."""
        for index, heads in self._aligning.items():
            for head in heads:
                queries = cache.queries[index][0, head, tokens].float()
                keys = cache.sound[index][0][0, head, :frames].float()
                yield (queries @ keys.T * keys.shape[1] ** -0.5).softmax(-1)

    def _attend_to_text(
        self, layer: int, cache: WindowCache, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        known = cache.text[layer, ..., : cache.length + len(queries), :]
        known[..., cache.length :, :] = torch.stack([self._split(keys), self._split(values)])
        return _attend(self._split(queries), known[0], known[1], causal=len(queries) > 1)

    def _attend_to_sound(self, layer: int, cache: WindowCache, queries: Tensor) -> Tensor:
        split = self._split(queries)
        if layer in cache.queries:
            cache.queries[layer][:, :, cache.length : cache.length + len(queries)] = split
        return _attend(split, *cache.sound[layer], causal=False)

    def _split(self, x: Tensor) -> Tensor:
        """[rows, width] to [1, heads, rows, head size]."""
        return x.view(1, len(x), self._heads, -1).transpose(1, 2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool) -> Tensor:
    mixed = scaled_dot_product_attention(queries, keys, values, is_causal=causal)
    return mixed[0].transpose(0, 1).flatten(1)
