"""Takes a recording of any length through a speech model, a window at a time."""

import asyncio
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.pipeline.audio.pauses import Loudness
from tokenlane.pipeline.audio.recording import Recording, Samples
from tokenlane.pipeline.audio.segments import (
    Segment,
    Word,
    compression_ratio,
    sentences,
    text_of,
    words_of,
)
from tokenlane.pipeline.audio.window import (
    SAMPLE_RATE,
    WINDOW_SECONDS,
    Window,
    WindowExecutor,
    WindowTokens,
)
from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.served_model import ServedModel

# In seconds:
_SHORTEST_WINDOW = 7.5
_MARGIN = (
    2  # No cut leaves less than this, and without a pause, words this near it are heard again.
)
_LEAD_IN = 0.5  # of silence, kept before a sound

_OVERLAP_WORDS, _OVERLAP_TOKENS = 3, 48
_TELLING_WORDS = 5
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6)
# Whisper's usual thresholds.
_REPETITIVE, _NO_SPEECH, _UNSURE = 2.4, 0.6, -1.0
_VARIED = 1.8  # a compression ratio that prose stays under
# Not the default threads, all of which may be waiting for transcripts.
_DECODING = ThreadPoolExecutor(4, "audio")


class TranscriptionOptions(Struct, frozen=True, kw_only=True):
    prompt: tuple[int, ...] = ()
    languages: tuple[str, ...] = ()  # the codes to choose from; none: all
    translate: bool = False
    temperature: float = 0


class Transcription:
    """One recording's. The model's observer is told of it as of one choice.

    A window ends in a pause. Where there is none, the next one overlaps it by a few words.
    """

    def __init__(
        self, model: ServedModel, recording: Recording, options: TranscriptionOptions
    ) -> None:
        assert isinstance(model.executor, WindowExecutor)
        self._model, self._executor = model, model.executor
        self._recording, self.options = recording, options
        self._languages = options.languages if model.info.languages else ("en",)
        self.language = self._languages[0] if len(self._languages) == 1 else None
        self.usage = Usage()
        self._size: float = WINDOW_SECONDS  # less, for a while, where the model repeats itself
        self._prefix: list[Word] = []
        self._spoken_until = 0.0
        self._stepped: float | None = None

    @property
    def seconds(self) -> float:
        """So far."""
        return self._recording.seconds

    async def segments(self) -> AsyncGenerator[Segment, None]:
        ending = "abort"
        try:
            while len(ahead := await self._peek()):
                for segment in await self._next_segments(ahead):
                    yield segment
            ending = "stop"
        except Exception:
            ending = "error"
            raise
        finally:
            self._recording.close()
            self._model.observer.ended(ending, self.usage, (), 0)

    async def _peek(self) -> Samples:
        return await asyncio.wrap_future(
            _DECODING.submit(self._recording.peek, _samples(self._size + _MARGIN))
        )

    async def _next_segments(self, ahead: Samples) -> list[Segment]:
        """Moves on through the recording, or else makes the window shorter."""
        loudness, seconds = Loudness(ahead), len(ahead) / SAMPLE_RATE
        if (silence := loudness.leading_silence()) > 2 * _LEAD_IN:
            return self._skip(ahead[: _samples(silence - _LEAD_IN)])
        if is_cut := seconds > self._size:
            seconds = loudness.quietest(self._size * 2 / 3, seconds - _MARGIN)
        samples = ahead[: _samples(seconds)]
        if not Loudness(samples).may_be_speech():
            return self._skip(samples)
        window, heard = await self._hear(samples)
        if _is_no_speech(heard):
            # After a prefix, it may only mean that a sentence has ended there.
            overlap = max(_samples(self._spoken_until - self.seconds), 0)
            return self._skip(samples[:overlap] if self._prefix else samples)
        words = words_of(heard, self._model.info.vocabulary, loudness, seconds)
        ratio = compression_ratio(text_of(words))
        size = min(self._size, seconds)
        if (ratio > _REPETITIVE or not heard.complete) and size > _SHORTEST_WINDOW:
            self._size = max(size / 2, _SHORTEST_WINDOW)
            return []  # The model loses count of repeats, but seldom in a short window.
        if ratio < _VARIED:
            self._size = min(self._size * 2, WINDOW_SECONDS)
        if not heard.complete:
            words = _before_the_loop(words)
        offset, self.language = self.seconds, heard.language
        if len(words) >= _TELLING_WORDS and heard.complete and fmean(heard.logprobs) > _UNSURE:
            self._languages = (heard.language,)  # A jingle must not decide it for all the rest.
        words = _not_before(self._spoken_until - offset, words)
        kept = self._advance(words, loudness, seconds, is_cut=is_cut)
        self._spoken_until = offset + kept[-1].end if kept else offset
        return [
            Segment(
                words=run,
                offset=offset,
                temperature=window.temperature,
                no_speech_prob=heard.no_speech_prob,
            )
            for run in sentences(kept)
        ]

    def _skip(self, samples: Samples) -> list[Segment]:
        self._recording.advance(len(samples))
        self._prefix = []
        return []

    def _advance(
        self, words: list[Word], loudness: Loudness, seconds: float, *, is_cut: bool
    ) -> list[Word]:
        """To where the next window begins. Gives the words that are settled."""
        resume, self._prefix = seconds, []
        if words and not self.options.translate:  # A translation's words are not in time order.
            end = words[-1].end
            settled = [word for word in words if word.end < seconds - _MARGIN / 2]
            overlap = settled[-_OVERLAP_WORDS:]
            if sum(len(word.token_ids) for word in overlap) > _OVERLAP_TOKENS:
                overlap = []
            if end > _LEAD_IN and loudness.voiced_seconds(end + 0.5, seconds) > 1:
                resume = loudness.quietest(end, end + 0.5)  # The model stopped early.
            elif is_cut and not loudness.is_pause(seconds) and overlap and overlap[0].start > 1:
                words, resume, self._prefix = settled, overlap[0].start, overlap
        self._recording.advance(_samples(resume))
        return words

    async def _hear(self, samples: Samples) -> tuple[Window, WindowTokens]:
        """A loop in a window that cannot be made shorter is tried at higher temperatures."""
        options = self.options
        window = Window(
            share=self._model.observer.share,
            samples=samples.tobytes(),
            prompt=options.prompt,
            prefix=tuple(token for word in self._prefix for token in word.token_ids),
            languages=self._languages,
            translate=options.translate,
            temperature=options.temperature,
        )
        heard = await self._run(window)
        if not (heard.complete or options.temperature or window.seconds > _SHORTEST_WINDOW):
            for temperature in _FALLBACK_TEMPERATURES:
                warmer = replace(window, temperature=temperature, seed=0)
                if (again := await self._run(warmer)).complete:
                    return warmer, again
        return window, heard

    async def _run(self, window: Window) -> WindowTokens:
        heard = await self._executor.transcribe(window)
        self.usage += Usage(heard.prompt_tokens, completion_tokens=len(heard.token_ids))
        last, self._stepped = self._stepped, time.monotonic()
        self._model.observer.stepped(last and self._stepped - last)
        self._model.observer.submitting(heard.prompt_tokens)  # Only the executor knows how many.
        return heard


def _samples(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE)


def _is_no_speech(heard: WindowTokens) -> bool:
    """To near silence Whisper says "you" or "Thank you.", and is sure of it."""
    if not heard.token_ids or (heard.no_speech_prob > 0.8 and len(heard.token_ids) <= 3):
        return True
    return heard.no_speech_prob > _NO_SPEECH and fmean(heard.logprobs) < _UNSURE


def _before_the_loop(words: list[Word]) -> list[Word]:
    while compression_ratio(text_of(words)) > _VARIED:
        words = words[:-1]
    return words


def _not_before(time: float, words: list[Word]) -> list[Word]:
    """Two windows that overlap may disagree a little."""
    return [replace(x, start=max(x.start, time), end=max(x.end, time)) for x in words]
