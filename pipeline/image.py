"""Pictures in a request."""

from msgspec import Struct


class Image(Struct, frozen=True):
    """Upright and opaque."""

    width: int
    height: int
    rgb: bytes
    key: bytes  # a hash of the content, for caches
    low_detail: bool = False


class ImagePart(Struct, tag="image"):
    """A picture in a message: its URL, and after `decode_images` the picture itself."""

    url: str
    param: str  # its place in the request, for errors
    low_detail: bool = False
    image: Image | None = None  # `decode_images` fills this in
    file_id: str = ""  # of an upload, from which `url` is filled in
