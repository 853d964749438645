"""The routes under /v1/audio."""

import asyncio
from contextlib import closing
from functools import partial

import msgspec
from litestar import Router, post
from litestar.types import ASGIApp, Receive, Scope, Send

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.form import read_form
from tokenlane.apis.http.replies import respond_with_bytes, respond_with_stream
from tokenlane.apis.openai.audio.encoder import TranscriptEncoder
from tokenlane.apis.openai.audio.request import AudioForm, options_of, read_audio_form
from tokenlane.pipeline.audio.recording import Recording
from tokenlane.pipeline.audio.transcription import Transcription
from tokenlane.pipeline.errors import ServerError

_TEXT = b"text/plain; charset=utf-8"
_MEDIA_TYPES = {"text": _TEXT, "srt": _TEXT, "vtt": b"text/vtt; charset=utf-8"}


@post("/transcriptions", status_code=200, opt={"form": AudioForm})
async def create_transcription(request: HttpRequest) -> ASGIApp:
    """The speech in a sound file, as text."""
    return partial(_answer, request, False)


@post("/translations", status_code=200, opt={"form": AudioForm})
async def create_translation(request: HttpRequest) -> ASGIApp:
    """The speech in a sound file, as English text."""
    return partial(_answer, request, True)


async def _answer(
    request: HttpRequest, translate: bool, scope: Scope, receive: Receive, send: Send
) -> None:
    """The upload must last until the reply has been sent."""
    context = context_of(request)
    async with read_form(request) as form:
        if context.detailed:
            context.body = msgspec.json.encode(form.fields | {"file": form.filename})
        body = read_audio_form(form)
        model = context.model(body.model, "transcribe")
        options = await asyncio.to_thread(options_of, body, model.info, translate=translate)
        most = context.limits.audio_seconds
        with closing(Recording(form.file, "file", most, "limits.audio_seconds")) as recording:
            # A stream's status is sent first, so these refusals cannot wait.
            await asyncio.to_thread(recording.measure)
            await asyncio.to_thread(recording.peek, 1)
            if not model.executor.healthy:
                message = "The model's engine is not running."
                raise ServerError(message, code="engine_unavailable", status=503)
            encoder = TranscriptEncoder(Transcription(model, recording, options), body, model.info)
            if body.stream:
                await respond_with_stream(encoder)(scope, receive, send)
            else:
                media_type = _MEDIA_TYPES.get(body.response_format, b"application/json")
                await respond_with_bytes(encoder.whole, media_type)(scope, receive, send)


def audio_router() -> Router:
    return Router("/v1/audio", route_handlers=[create_transcription, create_translation])
