"""From the bytes of a picture, as people really save them, to upright RGB."""

import io
from contextlib import suppress
from hashlib import blake2b

import numpy as np
import PIL.Image
from PIL import ImageFile, ImageOps

from tokenlane.pipeline.image import Image
from tokenlane.processors.media.errors import BadMedia

# Pillow has other decoders, some of which run programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def is_image(data: bytes) -> bool:
    """By its header. One that is damaged or too large is still an image."""
    try:
        PIL.Image.open(io.BytesIO(data), formats=_FORMATS).close()
    except PIL.UnidentifiedImageError:
        return False
    except Exception:  # Text may begin with `BM` or `GIF89a`, but has no NUL.
        return b"\0" in data[:64]
    return True


def decode_image(data: bytes, max_pixels: int) -> Image:
    too_large = BadMedia(f"it has more than the limit of {max_pixels} pixels (`max_pixels`)")
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as opened:
            if opened.width * opened.height > max_pixels:  # Only the header has been read.
                raise too_large
            _scale_transparency_key(opened)
            opened.load()
            with suppress(Exception):  # A broken EXIF block does not spoil the picture.
                ImageOps.exif_transpose(opened, in_place=True)
            picture = _as_rgb(opened)
    except BadMedia:
        raise
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise BadMedia(f"it is not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:
        raise BadMedia(f"the image is damaged ({error})") from None
    rgb = picture.tobytes()
    return Image(
        *picture.size, rgb, blake2b(rgb, digest_size=20, salt=picture.width.to_bytes(8)).digest()
    )


def _scale_transparency_key(picture: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour as stored."""
    if picture.format != "PNG" or (key := picture.info.get("transparency")) is None:
        return
    match picture.tile[0].args:
        case "L;2":
            picture.info["transparency"] = key * 85
        case "L;4":
            picture.info["transparency"] = key * 17
        case "RGB;16B":
            picture.info["transparency"] = tuple(channel >> 8 for channel in key)


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these to white, not scale them.
        values = np.nan_to_num(np.asarray(picture, np.float32))
        white = (
            65535
            if ";16" in picture.mode
            else next((w for w in (1, 255) if values.max() <= w), 65535)
        )
        values = np.where(values == picture.info.get("transparency"), white, values)
        picture = PIL.Image.fromarray(
            (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
        )
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white_page = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white_page, picture.convert("RGBA")).convert("RGB")
