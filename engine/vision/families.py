"""What each family of vision models puts in the place of an image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenlane.engine.vision.preprocessing import Preprocessor
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.image import Image

Spell = Callable[[int], str]  # a token's text

_GEMMA4_SIZES = (70, 1120)  # the fewest and the most tokens that its processor allows for


@dataclass(frozen=True)
class Family:
    # From the config, the preprocessor, the image and `Spell`, to the model's inputs and the text.
    expand: Callable[[Any, Preprocessor, Image, Spell], tuple[Any, str]]
    # From the config: the most tokens that an image has, if they all see each other, or else 0.
    joined_tokens: Callable[[Any], int] = lambda config: 0
    tiled: bool = False  # Its tiles can be encoded one at a time.


def _idefics(config: Any, preprocess: Preprocessor, image: Image, spell: Spell) -> tuple[Any, str]:
    options = {"do_image_splitting": False} if image.low_detail else {}
    inputs = preprocess(image, return_row_col_info=True, **options)
    vision, edge = config.vision_config, "<fake_token_around_image>"
    tile = spell(config.image_token_id) * (
        (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    )
    rows = [
        "".join(
            f"{edge}<row_{row + 1}_col_{column + 1}>{tile}"
            for column in range(inputs["cols"][0][0])
        )
        + "\n"
        for row in range(inputs["rows"][0][0])
    ]
    return inputs, "".join(rows) + "\n" * bool(rows) + f"{edge}<global-img>{tile}{edge}"


def _llava(config: Any, preprocess: Preprocessor, image: Image, spell: Spell) -> tuple[Any, str]:
    inputs, vision = preprocess(image), config.vision_config
    height, width = inputs["pixel_values"].shape[-2:]
    count = (height // vision.patch_size) * (width // vision.patch_size)
    count += (vision.model_type == "clip_vision_model") - (
        config.vision_feature_select_strategy == "default"
    )
    return inputs, spell(config.image_token_id) * count


def _gemma3(config: Any, preprocess: Preprocessor, image: Image, spell: Spell) -> tuple[Any, str]:
    body = spell(config.image_token_id) * config.mm_tokens_per_image
    text = f"\n\n{spell(config.boi_token_index)}{body}{spell(config.eoi_token_index)}\n\n"
    return preprocess(image, do_pan_and_scan=False), text


def _gemma4(config: Any, preprocess: Preprocessor, image: Image, spell: Spell) -> tuple[Any, str]:
    inputs = preprocess(image, **{"max_soft_tokens": _GEMMA4_SIZES[0]} if image.low_detail else {})
    body = spell(config.image_token_id) * int(inputs["num_soft_tokens_per_image"][0])
    return inputs, f"{spell(config.boi_token_id)}{body}{spell(config.eoi_token_id)}"


def _gemma4_joined_tokens(config: Any) -> int:
    return _GEMMA4_SIZES[-1] if config.text_config.use_bidirectional_attention == "vision" else 0


def _qwen(config: Any, preprocess: Preprocessor, image: Image, spell: Spell) -> tuple[Any, str]:
    inputs = preprocess(image)
    count = int(inputs["image_grid_thw"].prod()) // config.vision_config.spatial_merge_size**2
    return inputs, spell(config.image_token_id) * count


_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), Family(_idefics, tiled=True)),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), Family(_qwen)
    ),
    "llava": Family(_llava),
    "gemma3": Family(_gemma3, lambda config: config.mm_tokens_per_image),
    "gemma4": Family(_gemma4, _gemma4_joined_tokens),
}


def family_of(config: Any) -> Family:
    towers = ("clip_vision_model", "siglip_vision_model")
    if config.model_type not in _FAMILIES or (
        config.model_type == "llava" and config.vision_config.model_type not in towers
    ):
        raise ConfigError(
            f"images cannot be run exactly for this `{config.model_type}` model; set "
            "`images: false` on it in a deployment file to serve it for text alone"
        )
    return _FAMILIES[config.model_type]
