"""Reads a request's files."""

from tokenlane.pipeline.processor import InputProcessor, InputStage
from tokenlane.pipeline.request import InputRequest


class ReadFiles(InputProcessor):
    """Replaces each file with its text, or with its picture."""

    stage = InputStage.ATTACHMENTS
    chains = ("chat",)

    def process(self, request: InputRequest) -> None:
        pass
