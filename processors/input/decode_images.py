"""Loads a request's pictures."""

from hashlib import blake2b
from threading import Lock
from typing import Annotated

from cachetools import LRUCache
from msgspec import Meta
from msgspec.structs import replace

from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage
from tokenlane.pipeline.request import InputRequest
from tokenlane.processors.images.decoding import decode_image
from tokenlane.processors.media.errors import BadMedia
from tokenlane.processors.media.loading import MediaLoader, MediaOptions

_CACHE_BYTES = 128 << 20
# All of a request's pictures together may have so many times `max_pixels`.
_LARGEST_PER_REQUEST = 4


class _TooMany(BadMedia):
    """Truncating the conversation would help."""

    code = "too_many_images"


class ImageOptions(MediaOptions, frozen=True):
    max_pixels: Annotated[int, Meta(ge=1)] = 64_000_000
    max_images: Annotated[int, Meta(ge=1)] = 100


class DecodeImages(InputProcessor):
    """Decodes each image part where it stands among the text."""

    stage = InputStage.MESSAGES
    chains = ("chat", "embedding")
    options_type = ImageOptions

    def __init__(self, options: ImageOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._options, self._loader = options, MediaLoader(options)
        # A conversation brings its pictures again with every turn.
        self._lock = Lock()
        self._known: LRUCache[bytes, Image] = LRUCache(
            _CACHE_BYTES, lambda x: min(len(x.rgb), _CACHE_BYTES)
        )

    def process(self, request: InputRequest) -> None:
        parts, pixels, options = request.image_parts(), 0, self._options
        for index, part in enumerate(parts):
            try:
                if not self.model.takes_images:
                    raise BadMedia("this model takes only text")
                if len(parts) > options.max_images:
                    raise _TooMany(
                        f"the request has over {options.max_images} images (`max_images`)"
                    )
                image = self._decode(self._loader.load(part.url), request.cache_salt)
                pixels += image.width * image.height
                if index and pixels > _LARGEST_PER_REQUEST * options.max_pixels:
                    raise _TooMany(
                        f"the images together have over {_LARGEST_PER_REQUEST} times `max_pixels`"
                    )
            except BadMedia as fault:
                raise fault.refusal(part.param) from None
            part.image = (
                replace(image, key=image.key + b"low", low_detail=True)
                if part.low_detail
                else image
            )

    def _decode(self, data: bytes, salt: str) -> Image:
        secret = blake2b(salt.encode()).digest()
        key = blake2b(data, key=secret).digest()
        with self._lock:
            image = self._known.get(key)
        if image is None:
            image = decode_image(data, self._options.max_pixels)
            image = replace(image, key=blake2b(image.key, key=secret, digest_size=20).digest())
            with self._lock:
                self._known[key] = image
        return image
