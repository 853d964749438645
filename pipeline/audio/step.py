"""The way from an input step to a served speech model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from tokenlane.pipeline.audio.recording import Recording
from tokenlane.pipeline.audio.segments import text_of
from tokenlane.pipeline.audio.transcription import Transcription, TranscriptionOptions
from tokenlane.pipeline.audio.window import WindowExecutor
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.processor import InputProcessor, InputStage
from tokenlane.pipeline.request_thread import current_observer, on_loop
from tokenlane.pipeline.served_model import ServedModel


class SpeechStep(InputProcessor, ABC):
    """Its stage runs in the server's own process, where the executors are."""

    stage = InputStage.ATTACHMENTS
    chains = ("chat",)

    @abstractmethod
    def bind(self, models: Mapping[str, ServedModel]) -> None:
        """Meets its deployment's speech models, by name. Raises `ConfigError` if none fits."""


def transcribe(model: ServedModel, recording: Recording, options: TranscriptionOptions) -> str:
    """For such a step. It blocks, and the work is reported under `model`."""
    assert isinstance(model.executor, WindowExecutor)
    if (loop := model.executor.loop) is None:
        raise RequestError(
            f"`{recording.param}` needs `{model.name}` to transcribe it, and only a server runs "
            "that model. Its `/explain` shows the prompt.",
            param=recording.param,
        )
    working = replace(model, observer=current_observer.get().for_model(model.name))

    async def whole() -> str:
        return text_of([x async for x in Transcription(working, recording, options).segments()])

    return on_loop(whole(), loop).strip()
