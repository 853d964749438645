import base64
import io

import numpy as np
from PIL import Image


def saved(picture, kind="PNG", **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(picture, kind="PNG", **options):
    return "data:image/png;base64," + base64.b64encode(saved(picture, kind, **options)).decode()


def noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def part(source, **options):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **options}}


def text(words):
    return {"type": "text", "text": words}
