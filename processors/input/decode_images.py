"""Loads a request's pictures."""

import base64
import re
from hashlib import blake2b
from pathlib import Path
from threading import Lock
from typing import Annotated
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from cachetools import LRUCache
from msgspec import Meta
from msgspec.structs import replace

from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.sizes import parse_size
from tokenlane.processors.images.decoding import BadImage, decode_image
from tokenlane.processors.images.fetching import AddressPolicy, fetch

_CACHE_BYTES = 128 << 20
# All of a request's pictures together may have so many times `max_pixels`.
_LARGEST_PER_REQUEST = 4


class _TooMany(BadImage):
    """Truncating the conversation would help."""


class ImageOptions(Options, frozen=True):
    allowed_media_domains: list[str] = []
    allowed_local_media_path: str | None = None
    max_bytes: int | str = "24MiB"
    max_pixels: Annotated[int, Meta(ge=1)] = 64_000_000
    max_images: Annotated[int, Meta(ge=1)] = 100
    fetch_seconds: Annotated[float, Meta(gt=0)] = 10


class DecodeImages(InputProcessor):
    """Decodes each image part where it stands among the text."""

    stage = InputStage.MESSAGES
    chains = ("chat", "embedding")
    options_type = ImageOptions

    def __init__(self, options: ImageOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._options = options
        self._policy = AddressPolicy(options.allowed_media_domains)
        self._max_bytes = parse_size(options.max_bytes, "max_bytes")
        folder = options.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise ConfigError(f"`allowed_local_media_path` is not a folder: {self._folder}")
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
                    raise BadImage("this model takes only text")
                if len(parts) > options.max_images:
                    raise _TooMany(
                        f"the request has over {options.max_images} images (`max_images`)"
                    )
                image = self._decode(self._read(part.url.strip()), request.cache_salt)
                pixels += image.width * image.height
                if index and pixels > _LARGEST_PER_REQUEST * options.max_pixels:
                    raise _TooMany(
                        f"the images together have over {_LARGEST_PER_REQUEST} times `max_pixels`"
                    )
            except BadImage as fault:
                code = "too_many_images" if isinstance(fault, _TooMany) else None
                message = f"Invalid `{part.param}`: {fault}."
                raise RequestError(message, param=part.param, code=code) from None
            part.image = (
                replace(image, key=image.key + b"low", low_detail=True)
                if part.low_detail
                else image
            )

    def _decode(self, data: bytes, salt: str) -> Image:
        if len(data) > self._max_bytes:
            raise BadImage(f"it is larger than the limit of {self._max_bytes} bytes (`max_bytes`)")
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

    def _read(self, url: str) -> bytes:
        """At most a little over `max_bytes`."""
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return _read_data_url(url)
        if scheme in ("http", "https"):
            return fetch(url, self._policy, self._max_bytes, self._options.fetch_seconds)
        if scheme == "file":
            return self._read_file(url)
        raise BadImage("it must be a data:, http(s): or file: URL")

    def _read_file(self, url: str) -> bytes:
        try:
            file = Path(unquote(urlsplit(url).path)).resolve()
            if self._folder and file.is_relative_to(self._folder) and file.is_file():
                with file.open("rb") as opened:
                    return opened.read(self._max_bytes + 1)
        except (OSError, ValueError, RuntimeError):
            pass  # One message for all, so that it tells nothing about other files.
        raise BadImage("it is no readable file under this server's `allowed_local_media_path`")


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not (comma and payload):
        raise BadImage("the data URL has no payload after a comma")
    data = unquote_to_bytes(payload)
    if not re.search(r";\s*base64\s*(;|$)", header, re.IGNORECASE):
        return data
    try:  # Either alphabet, with line breaks, and with or without padding.
        return base64.urlsafe_b64decode(b"".join(data.split()).rstrip(b"=") + b"==")
    except ValueError:
        raise BadImage("the data URL's base64 is damaged") from None
