"""Transcribes a request's sounds."""

from tokenlane.pipeline.processor import InputProcessor, InputStage
from tokenlane.pipeline.request import InputRequest


class TranscribeAudio(InputProcessor):
    """Replaces each sound with its transcript."""

    stage = InputStage.ATTACHMENTS
    chains = ("chat",)

    def process(self, request: InputRequest) -> None:
        pass
