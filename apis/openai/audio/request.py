"""The form of a transcription or a translation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenlane.apis.http.body import convert, invalid, refuse_unsupported, unsupported
from tokenlane.apis.http.form import Form
from tokenlane.pipeline.audio.hints import language_code, prompt_ids, prompt_room
from tokenlane.pipeline.audio.transcription import TranscriptionOptions
from tokenlane.pipeline.model import ModelInfo

_LISTS = ("timestamp_granularities", "include", "languages", "keywords")
_NO_SPEAKERS = "Whisper does not tell speakers apart"
_REFUSED = dict.fromkeys(("known_speaker_names", "known_speaker_references"), _NO_SPEAKERS) | {
    f"chunking_strategy[{name}]": "long audio is cut at its pauses, with no settings"
    for name in ("prefix_padding_ms", "silence_duration_ms", "threshold")
}


class AudioForm(Struct):
    """The fields beside `file`."""

    model: str | None = None
    language: str | None = None
    languages: list[str] = []
    prompt: str = ""
    keywords: list[str] = []
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    include: list[Literal["logprobs"]] = []
    chunking_strategy: Literal["auto", "server_vad"] = "auto"
    stream: bool = False


def read_audio_form(form: Form) -> AudioForm:
    fields: dict[str, Any] = dict(form.fields)
    refuse_unsupported(fields, _REFUSED)
    if fields.get("response_format") == "diarized_json":
        raise unsupported("response_format", f"{_NO_SPEAKERS}, as `diarized_json` needs")
    fields |= {name: [fields[name]] for name in _LISTS if isinstance(fields.get(name), str)}
    if strategy := fields.get("chunking_strategy[type]"):
        fields["chunking_strategy"] = strategy
    body = convert(fields, AudioForm, strict=False)
    kind, granularities = body.response_format, body.timestamp_granularities
    timed = {"verbose_json": {"word", "segment"}, "srt": {"segment"}, "vtt": {"segment"}}
    if not timed.get(kind, set()).issuperset(granularities):
        raise invalid("timestamp_granularities", "it needs the `response_format` `verbose_json`")
    if body.include and kind != "json":
        raise invalid("include", "it needs the `response_format` `json`")
    if body.stream and kind in timed:
        raise invalid("stream", "it needs the `response_format` `json` or `text`")
    if body.language and body.languages:
        raise invalid("languages", "give either it or `language`")
    return body


def options_of(body: AudioForm, model: ModelInfo, *, translate: bool) -> TranscriptionOptions:
    if translate and not model.languages:
        raise invalid("model", "it knows only English, so it cannot translate")
    if translate and "word" in body.timestamp_granularities:
        raise unsupported("timestamp_granularities", "a translation's words have no times")
    param = "languages" if body.languages else "language"
    given = [x for x in body.languages or [body.language or ""] if x and x.lower() != "auto"]
    # Last, since a long prompt loses its beginning.
    keywords = ", ".join(body.keywords)
    if len(prompt_ids(model, keywords)) >= prompt_room(model):
        raise invalid("keywords", f"they must be under {prompt_room(model)} tokens together")
    return TranscriptionOptions(
        prompt=prompt_ids(model, f"{body.prompt} {keywords}"),
        languages=tuple(language_code(model, each, param) for each in given),
        translate=translate,
        temperature=body.temperature,
    )
