"""Finds formats by name, and tells from a template which ones a model uses."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import msgspec

from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.events import Text, ToolCallArguments, ToolCallStart
from tokenlane.pipeline.model import ModelInfo
from tokenlane.processors.formats.call_parser import AnswerParser
from tokenlane.processors.formats.reasoning_format import ReasoningFormat
from tokenlane.processors.formats.tool_format import ToolFormat
from tokenlane.processors.templates.model_templates import ModelTemplates
from tokenlane.processors.templates.probe import SAMPLE_CALL, SAMPLE_TOOL

F = TypeVar("F", ToolFormat, ReasoningFormat)

_DEFAULT_TOOL_FORMAT = "hermes"


class Detected(NamedTuple):
    name: str | None
    reason: str


def find_format(name: str, kind: type[F]) -> F:
    if found := _formats(name, kind):
        return found[0]
    raise ConfigError(f"`{name}` is not a {'tool' if kind is ToolFormat else 'reasoning'} format")


def tool_format_of(model: ModelInfo) -> ToolFormat:
    """What past calls and instructions are written in, with the template's own layout first."""
    name = model.tool_format or detect_tool_format(model).name or _DEFAULT_TOOL_FORMAT
    found, probed = find_format(name, ToolFormat), ModelTemplates(model).for_tools
    sample = probed.with_call if probed else ""
    layouts = sorted(found.layouts, key=lambda x: str(x.write([SAMPLE_CALL])) not in sample)
    return replace(found, layouts=tuple(layouts))


def reasoning_format_of(model: ModelInfo) -> ReasoningFormat | None:
    name = model.reasoning_format or detect_reasoning_format(model).name
    return find_format(name, ReasoningFormat) if name else None


def detect_tool_format(model: ModelInfo) -> Detected:
    if (probed := ModelTemplates(model).for_tools) is None:
        return Detected(None, "there is no chat template")
    formats = _builtin(ToolFormat)
    unread = {each.name: _unread_length(each, probed.with_call) for each in formats}
    if read := {name: length for name, length in unread.items() if length is not None}:
        # A format without markers also finds the JSON inside another's.
        return Detected(
            min(read, key=read.__getitem__), "it reads back a call that the template wrote"
        )
    asked = [f for f in formats if f.hints and all(hint in probed.with_tools for hint in f.hints)]
    if asked:
        most_specific = max(asked, key=lambda each: len(each.hints))
        return Detected(most_specific.name, "the template's instructions ask for it")
    if not probed.profile.reads_tools:
        return Detected(_DEFAULT_TOOL_FORMAT, "the template has no format of its own")
    return Detected(None, "the template takes tools in no known format; name one with `format`")


def detect_reasoning_format(model: ModelInfo) -> Detected:
    text = "".join(each.template.source + "".join(each.samples) for each in ModelTemplates(model))
    for candidate in _builtin(ReasoningFormat):
        if candidate.is_used_by(text):
            return Detected(candidate.name, "the template writes its markers")
    return Detected(None, "the template has no reasoning markers")


def _formats(name: str, kind: type[F]) -> list[F]:
    """A name may stand for both a tool format and a reasoning format."""
    found = registry.load(registry.FORMATS, name)
    return [x for x in (found if isinstance(found, tuple) else (found,)) if isinstance(x, kind)]


def _builtin(kind: type[F]) -> list[F]:
    """A plugin's format is imported only if the deployment names it."""
    names = registry.installed(registry.FORMATS, distribution="tokenlane")
    return [found for name in names for found in _formats(name, kind)]


def _unread_length(tool_format: ToolFormat, sample: str) -> int | None:
    """How much of the sample is left as text. None if the format does not find the call in it."""
    parser = AnswerParser(tool_format, [SAMPLE_TOOL])
    events = parser.feed(sample) + parser.finish(cut=False)
    arguments = "".join(event.text for event in events if isinstance(event, ToolCallArguments))
    calls = sum(isinstance(event, ToolCallStart) for event in events)
    try:
        if calls != 1 or msgspec.json.decode(arguments) != SAMPLE_CALL.arguments:
            return None
    except msgspec.DecodeError:
        return None
    return sum(len(event.text) for event in events if isinstance(event, Text))
