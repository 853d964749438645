"""Runs a model's vision tower."""

from typing import Any

import torch
from torch import Tensor

from tokenlane.engine.local.messages import NewImage
from tokenlane.engine.vision.families import family_of
from tokenlane.engine.vision.worker.placed import EncodedImage, as_tensors


class VisionEncoder:
    """Turns an image's pixels into its features, a piece at a time."""

    def __init__(self, model: Any) -> None:
        self._model, self._family = model, family_of(model.config)

    def receive(self, message: NewImage) -> EncodedImage:
        inputs, grid = as_tensors(message.arrays), None
        if "image_grid_thw" in inputs:
            _, rows, columns = (
                inputs["image_grid_thw"][0] // self._model.config.vision_config.spatial_merge_size
            ).tolist()
            grid = (rows, columns)
        calls = [inputs]
        if self._family.tiled:
            tiles = range(inputs["pixel_values"].shape[1])
            calls = [{name: x[:, tile : tile + 1] for name, x in inputs.items()} for tile in tiles]
        joined = self._family.joined_tokens(self._model.config) > 0
        return EncodedImage(message.key, calls, grid, joined)

    def advance(self, image: EncodedImage) -> None:
        """One call of the tower, so that other sequences can run between an image's tiles."""
        model = self._model
        inputs = {
            name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)
            for name, x in image.pending[0].items()
        }
        output = model.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([_rows(layer) for layer in layers])
        image.features = (
            torch.cat((image.features, features), 1) if len(image.features) else features
        )
        del image.pending[0]


def _rows(features: Any) -> Tensor:
    """Models and versions differ on whether this is a tensor or a list of them."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
