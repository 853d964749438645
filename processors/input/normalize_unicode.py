"""One spelling for text that looks the same."""

import unicodedata
from functools import partial
from typing import Literal

from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.request import InputRequest


class NormalizeUnicode(InputProcessor):
    """Puts the client's text in one Unicode normal form."""

    class Settings(Options, frozen=True):
        form: Literal["NFC", "NFD", "NFKC", "NFKD"] = "NFC"

    stage = InputStage.MESSAGES
    options_type = Settings

    def process(self, request: InputRequest) -> None:
        request.rewrite_text(partial(unicodedata.normalize, self.options.form))
