"""The bytes behind a URL in a request, under the operator's media policy."""

import base64
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from msgspec import Meta

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.processor import Options
from tokenlane.pipeline.sizes import parse_size
from tokenlane.processors.media.errors import BadMedia
from tokenlane.processors.media.fetching import AddressPolicy, fetch


class MediaOptions(Options, frozen=True):
    """By default only `data:` URLs are read."""

    allowed_media_domains: list[str] = []
    allowed_local_media_path: str | None = None
    max_bytes: int | str = "24MiB"
    fetch_seconds: Annotated[float, Meta(gt=0)] = 10


class MediaLoader:
    """Reads `data:`, `http(s):` and `file:` URLs, or raises `BadMedia`. It blocks."""

    def __init__(self, options: MediaOptions) -> None:
        self._policy = AddressPolicy(options.allowed_media_domains)
        self._max_bytes = parse_size(options.max_bytes, "max_bytes")
        self._fetch_seconds = options.fetch_seconds
        folder = options.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise ConfigError(f"`allowed_local_media_path` is not a folder: {self._folder}")

    def load(self, url: str) -> bytes:
        if len(data := self._read(url.strip())) > self._max_bytes:
            raise BadMedia(f"it is larger than the limit of {self._max_bytes} bytes (`max_bytes`)")
        return data

    def _read(self, url: str) -> bytes:
        """At most a little over `max_bytes`."""
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return _read_data_url(url)
        if scheme in ("http", "https"):
            return fetch(url, self._policy, self._max_bytes, self._fetch_seconds)
        if scheme == "file":
            return self._read_file(url)
        raise BadMedia("it must be a data:, http(s): or file: URL")

    def _read_file(self, url: str) -> bytes:
        try:
            file = Path(unquote(urlsplit(url).path)).resolve()
            if self._folder and file.is_relative_to(self._folder) and file.is_file():
                with file.open("rb") as opened:
                    return opened.read(self._max_bytes + 1)
        except (OSError, ValueError, RuntimeError):
            pass  # One message for all, so that it tells nothing about other files.
        raise BadMedia("it is no readable file under this server's `allowed_local_media_path`")


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not (comma and payload):
        raise BadMedia("the data URL has no payload after a comma")
    data = unquote_to_bytes(payload)
    if not re.search(r";\s*base64\s*(;|$)", header, re.IGNORECASE):
        return data
    try:  # Either alphabet, with line breaks, and with or without padding.
        return base64.urlsafe_b64decode(b"".join(data.split()).rstrip(b"=") + b"==")
    except ValueError:
        raise BadMedia("the data URL's base64 is damaged") from None
