"""A model's own image preprocessing, in its Pillow version: the default one needs torchvision."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from tokenlane.engine.local.messages import Array
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.image import Image

_LOW_DETAIL_EDGE = 512


def read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


class Preprocessor:
    """Turns one picture into the arrays that the model's tower takes."""

    def __init__(self, folder: Path) -> None:
        import transformers  # It takes a second, which only vision should pay.

        settings = read_json(folder / "processor_config.json").get("image_processor") or read_json(
            folder / "preprocessor_config.json"
        )
        name = settings.get("image_processor_type") or settings.get("feature_extractor_type", "")
        name = (
            name.replace("FeatureExtractor", "ImageProcessor")
            .removesuffix("Fast")
            .removesuffix("Pil")
        )
        try:
            self.inner = getattr(
                transformers, f"{name.replace('Qwen2_5_VL', 'Qwen2VL')}Pil"
            ).from_pretrained(folder)
        except Exception as error:
            raise ConfigError(f"its image processor `{name}` cannot be loaded: {error}") from error

    def __call__(self, image: Image, **options: Any) -> Any:
        picture = PIL.Image.frombytes("RGB", (image.width, image.height), image.rgb)
        if image.low_detail and hasattr(
            self.inner, "merge_size"
        ):  # These have no tiles to turn off.
            picture.thumbnail((_LOW_DETAIL_EDGE, _LOW_DETAIL_EDGE))
        try:
            return self.inner(images=[picture], return_tensors="np", **options)
        except ValueError as error:
            size = f"{image.width}×{image.height}"
            raise RequestError(
                f"The model cannot take the {size} image: {error}", param="messages"
            ) from None


def pack_arrays(inputs: Any) -> dict[str, Array]:
    names = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
    arrays = {name: np.asarray(inputs[name]) for name in names if name in inputs}
    return {name: Array(x.dtype.str, x.shape, x.tobytes()) for name, x in arrays.items()}
