"""Transcribes a request's sounds."""

from collections.abc import Mapping
from contextlib import ExitStack
from hashlib import blake2b
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import Annotated, NamedTuple

from cachetools import LRUCache
from msgspec import Meta

from tokenlane.pipeline.attachment import Attachment
from tokenlane.pipeline.audio.hints import language_code, prompt_ids
from tokenlane.pipeline.audio.recording import PADDING_SECONDS, Recording
from tokenlane.pipeline.audio.step import SpeechStep, transcribe
from tokenlane.pipeline.audio.transcription import TranscriptionOptions
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import InputRequest, TextPart
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.processors.media.errors import BadMedia
from tokenlane.processors.media.loading import MediaLoader, MediaOptions

_PLACEHOLDER = "{transcript}"
_NO_SPEECH = "(no speech)"
_CACHE_CHARACTERS, _ENTRY_CHARACTERS = 16 << 20, 256
_BYTES_IN_MEMORY = 1 << 20


class _TooMuch(BadMedia):
    code = "limit_exceeded"


class _Transcript(NamedTuple):
    text: str
    seconds: float


class AudioOptions(MediaOptions, frozen=True):
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    template: str = f"Audio transcript: {_PLACEHOLDER}"
    max_seconds: Annotated[float, Meta(gt=0)] = 1800
    max_sounds: Annotated[int, Meta(ge=1)] = 100


class TranscribeAudio(SpeechStep):
    """Replaces each sound with its transcript, from a served Whisper model."""

    options_type = AudioOptions

    def __init__(self, options: AudioOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        if _PLACEHOLDER not in options.template:
            raise ConfigError(f"`template` must hold `{_PLACEHOLDER}`")
        self._options, self._loader = options, MediaLoader(options)
        # A conversation brings its sounds again with every turn.
        self._lock = Lock()
        self._known: LRUCache[bytes, _Transcript] = LRUCache(
            _CACHE_CHARACTERS, lambda x: min(len(x.text) + _ENTRY_CHARACTERS, _CACHE_CHARACTERS)
        )

    def bind(self, models: Mapping[str, ServedModel]) -> None:
        options, served = self._options, ", ".join(f"`{name}`" for name in models)
        if not models:
            raise ConfigError("it needs a Whisper model among `models`, and there is none")
        name = next(iter(models)) if options.model is None and len(models) == 1 else options.model
        if name is None or name not in models:
            wrong = f", not `{name}`" if name else ""
            raise ConfigError(f"`model` must name a served Whisper model ({served}){wrong}")
        self._whisper, given = models[name], options.language
        try:
            languages = (language_code(self._whisper.info, given, "language"),) if given else ()
        except RequestError as error:
            raise ConfigError(str(error)) from None
        prompt = prompt_ids(self._whisper.info, options.prompt)
        self._hints = TranscriptionOptions(prompt=prompt, languages=languages)

    def notes(self) -> list[str]:
        return [f"`{self._whisper.name}` transcribes sounds, and this model gets only the text"]

    def process(self, request: InputRequest) -> None:
        parts = [x for x in request.parts() if isinstance(x, Attachment) and x.kind == "audio"]
        if len(parts) > (most := self._options.max_sounds):
            fault = _TooMuch(f"the request has over {most} sounds (`max_sounds`)")
            raise fault.refusal(parts[most].param)
        with ExitStack() as files:
            # All are checked before any is transcribed.
            sounds, seconds = list[tuple[bytes, _Transcript | Recording]](), 0.0
            for part in parts:
                key, sound = self._load(part, request.cache_salt, files)
                seconds += sound.measure() if isinstance(sound, Recording) else sound.seconds
                self._check_length(seconds, part)
                sounds.append((key, sound))
            texts, seconds = [], 0.0
            for part, (key, sound) in zip(parts, sounds, strict=True):
                heard = self._transcribe(key, sound) if isinstance(sound, Recording) else sound
                self._check_length(seconds := seconds + heard.seconds, part)  # Packets may lie.
                texts.append(self._options.template.replace(_PLACEHOLDER, heard.text or _NO_SPEECH))
        request.replace_attachments("audio", lambda _: TextPart(texts.pop(0)))

    def _load(
        self, part: Attachment, salt: str, files: ExitStack
    ) -> tuple[bytes, _Transcript | Recording]:
        try:
            data = self._loader.load(part.url)
        except BadMedia as fault:
            raise fault.refusal(part.param) from None
        key = blake2b(data, key=blake2b(salt.encode()).digest()).digest()
        if known := self._recall(key):
            return key, known
        file = files.enter_context(SpooledTemporaryFile(_BYTES_IN_MEMORY))  # noqa: SIM115
        file.write(data)
        return key, Recording(file, part.param, self._options.max_seconds, "max_seconds")

    def _recall(self, key: bytes) -> _Transcript | None:
        with self._lock:
            return self._known.get(key)

    def _transcribe(self, key: bytes, recording: Recording) -> _Transcript:
        if not (heard := self._recall(key)):
            text = transcribe(self._whisper, recording, self._hints)
            with self._lock:
                heard = self._known[key] = _Transcript(text, recording.seconds)
        return heard

    def _check_length(self, seconds: float, part: Attachment) -> None:
        if seconds > (most := self._options.max_seconds) + PADDING_SECONDS:
            fault = _TooMuch(f"the sounds together last over {most:g} seconds (`max_seconds`)")
            raise fault.refusal(part.param)
