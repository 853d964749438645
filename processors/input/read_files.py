"""Reads a request's files."""

import json
import re
from hashlib import blake2b
from threading import Condition
from typing import Annotated

from cachetools import LRUCache, cached
from msgspec import Meta

from tokenlane.pipeline.attachment import Attachment, data_url
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage
from tokenlane.pipeline.request import InputRequest, Part, TextPart
from tokenlane.processors.images.decoding import is_image
from tokenlane.processors.media.documents import is_pdf, pdf_text, plain_text
from tokenlane.processors.media.errors import BadMedia
from tokenlane.processors.media.loading import MediaLoader, MediaOptions

_EMPTY = re.compile(r"data:[^,]{0,200},")
_CACHE_CHARACTERS = 16 << 20


class FileOptions(MediaOptions, frozen=True):
    max_files: Annotated[int, Meta(ge=1)] = 100
    max_pages: Annotated[int, Meta(ge=1)] = 1000
    read_seconds: Annotated[float, Meta(gt=0)] = 60


class ReadFiles(InputProcessor):
    """Replaces each text file and PDF with its text, and each image file with an image part."""

    stage = InputStage.ATTACHMENTS
    chains = ("chat",)
    options_type = FileOptions

    def __init__(self, options: FileOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._options, self._loader = options, MediaLoader(options)
        # A conversation brings its files again with every turn, and a batch with every line.
        known = LRUCache[object, str | BadMedia](_CACHE_CHARACTERS, lambda x: len(str(x)) + 256)
        self._once = cached(
            known, lambda data, salt: (blake2b(data).digest(), salt), condition=Condition()
        )(lambda data, salt: self._text_or_fault(data))

    def process(self, request: InputRequest) -> None:
        files = [x for x in request.parts() if isinstance(x, Attachment) and x.kind == "file"]
        if len(files) > (most := self._options.max_files):
            message = f"The request has over {most} files (`max_files`)."
            raise RequestError(message, param=files[most].param, code="limit_exceeded")
        if files:
            request.replace_attachments("file", lambda file: self._read(file, request.cache_salt))

    def _read(self, file: Attachment, salt: str) -> Part:
        """What a file is goes by its bytes: clients get names and media types wrong."""
        try:
            data = b"" if _EMPTY.fullmatch(file.url) else self._loader.load(file.url)
            if is_image(data):
                return ImagePart(data_url(data), file.param)
            text = self._once(data, salt) if is_pdf(data) else plain_text(data)
        except BadMedia as fault:
            raise fault.refusal(file.param) from None
        if isinstance(text, BadMedia):
            raise text.refusal(file.param)
        name = f" name={json.dumps(file.name, ensure_ascii=False)}" if file.name else ""
        return TextPart(f"<file{name}>\n{text.rstrip()}\n</file>")

    def _text_or_fault(self, data: bytes) -> str | BadMedia:
        try:
            return pdf_text(data, self._options.max_pages, self._options.read_seconds)
        except BadMedia as fault:
            return BadMedia(str(fault))  # Its traceback would keep the whole document.
