"""A transcription in each `response_format`, and as a stream."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from html import escape
from statistics import fmean

import msgspec

from tokenlane.apis.http.sse import sse
from tokenlane.apis.openai.audio.request import AudioForm
from tokenlane.pipeline.audio.hints import language_names
from tokenlane.pipeline.audio.segments import Segment, compression_ratio, text_of
from tokenlane.pipeline.audio.transcription import Transcription
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.model import ModelInfo


class TranscriptEncoder:
    """Every format has the same text."""

    def __init__(self, transcription: Transcription, body: AudioForm, model: ModelInfo) -> None:
        self._transcription, self._body, self._model = transcription, body, model

    async def whole(self) -> bytes:
        segments = [segment async for segment in self._transcription.segments()]
        return await asyncio.to_thread(self._written, segments)

    async def stream(self) -> AsyncGenerator[bytes, None]:
        sent: list[Segment] = []
        async with aclosing(self._transcription.segments()) as segments:
            async for segment in segments:
                delta = {"delta": segment.text if sent else segment.text.lstrip()}
                yield sse({"type": "transcript.text.delta"} | delta | self._logprobs([segment]))
                sent.append(segment)
        used = self._transcription.usage
        usage = {
            "type": "tokens",
            "input_tokens": used.prompt_tokens,
            "output_tokens": used.completion_tokens,
            "total_tokens": used.prompt_tokens + used.completion_tokens,
        }
        whole = await asyncio.to_thread(self._plain, sent)
        yield sse({"type": "transcript.text.done"} | whole | {"usage": usage})

    def failure(self, error: Json) -> bytes:
        return sse(error)

    def _written(self, segments: Sequence[Segment]) -> bytes:
        kind = self._body.response_format
        if kind == "text":
            return f"{text_of(segments).lstrip()}\n".encode()
        if kind in ("srt", "vtt"):
            return (_srt(segments) if kind == "srt" else _vtt(segments)).encode()
        usage = {"type": "duration", "seconds": math.ceil(self._transcription.seconds)}
        whole = self._plain(segments) if kind == "json" else self._verbose(segments)
        return msgspec.json.encode(whole | {"usage": usage})

    def _plain(self, segments: Sequence[Segment]) -> Json:
        code = self._transcription.language
        found = {"text": text_of(segments).lstrip(), "languages": [{"code": code}] if code else []}
        return found | self._logprobs(segments)

    def _logprobs(self, segments: Iterable[Segment]) -> Json:
        if not self._body.include:
            return {}
        spelling = self._model.vocabulary
        tokens = [
            {"token": spelling.token_text(i), "bytes": list(spelling.token_bytes(i)), "logprob": x}
            for segment in segments
            for i, x in segment.tokens()
        ]
        return {"logprobs": tokens}

    def _verbose(self, segments: Sequence[Segment]) -> Json:
        transcription, options = self._transcription, self._transcription.options
        code = "en" if options.translate else transcription.language
        whole = {
            "task": "translate" if options.translate else "transcribe",
            "language": language_names(self._model)[code] if code else "unknown",
            "duration": round(transcription.seconds, 3),
            "text": text_of(segments).lstrip(),
            "segments": [_described(index, segment) for index, segment in enumerate(segments)],
        }
        if "word" in self._body.timestamp_granularities:
            whole["words"] = [
                {"word": _bare(word.text)} | _times(x.offset + word.start, x.offset + word.end)
                for x in segments
                for word in x.words
            ]
        return whole


def _described(index: int, segment: Segment) -> Json:
    ids, logprobs = zip(*segment.tokens(), strict=True)
    return {
        "id": index,
        "seek": round(segment.offset * 100),  # in frames of the spectrogram
        **_times(segment.start, segment.end),
        "text": segment.text,
        "tokens": ids,
        "temperature": segment.temperature,
        "avg_logprob": fmean(logprobs),
        "compression_ratio": compression_ratio(segment.text),
        "no_speech_prob": segment.no_speech_prob,
    }


def _times(start: float, end: float) -> Json:
    return {"start": round(start, 3), "end": round(end, 3)}


def _bare(word: str) -> str:
    return word.strip(' .,!?;:"“”。，、！？') or word.strip()


def _srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_span(segment, ',')}\n{_line(segment)}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def _vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_span(x, '.')}\n{escape(_line(x), quote=False)}\n\n" for x in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """A blank line would end the cue, and an arrow would begin one."""
    return " ".join(segment.text.split()).replace("-->", "→")


def _span(segment: Segment, point: str) -> str:
    def clock(time: float) -> str:
        seconds, fraction = divmod(round(time * 1000), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{fraction:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
