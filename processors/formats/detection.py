"""Finds formats by name, and tells from a template which ones a model uses."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.derivation.frames import Frames
from tokenlane.processors.formats.derivation.layouts import derive_tool_format
from tokenlane.processors.formats.derivation.readback import misread
from tokenlane.processors.formats.derivation.reasoning import (
    DERIVED,
    around_reasoning,
    derive_reasoning,
)
from tokenlane.processors.formats.derivation.turns import IDS, ONE_CALL, VALUE, Turns
from tokenlane.processors.formats.descriptions import DESCRIBED, from_description
from tokenlane.processors.formats.framing import words
from tokenlane.processors.formats.harmony import Harmony
from tokenlane.processors.formats.reasoning_format import ReasoningFormat
from tokenlane.processors.formats.tool_format import Layout, ToolFormat
from tokenlane.processors.templates.model_templates import ModelTemplates
from tokenlane.processors.templates.probed_template import ProbedTemplate

logger = logging.getLogger(__name__)

F = TypeVar("F", ToolFormat, ReasoningFormat)

_DEFAULT_TOOL_FORMAT = "hermes"
_SAMPLE = [ToolCall(id=IDS[0], name=name, arguments=arguments) for name, arguments in ONE_CALL]


class Detected(NamedTuple, Generic[F]):
    format: F | None  # Its name is the one that it is registered under, or `derived`.
    reason: str


def find_format(name: str, kind: type[F]) -> F:
    if found := _formats(name, kind):
        return found[0]
    raise ConfigError(f"`{name}` is not a {'tool' if kind is ToolFormat else 'reasoning'} format")


def tool_format_of(model: ModelInfo) -> ToolFormat:
    """What past calls and instructions are written in, with the template's own layout first."""
    if model.tool_format == DESCRIBED:
        return from_description(model.described_formats["tools"], ToolFormat)
    detected = detect_tool_format(model).format
    if detected and model.tool_format in (None, detected.name):
        return detected
    frames = _frames_of(model)
    found = find_format(model.tool_format or _DEFAULT_TOOL_FORMAT, ToolFormat)
    return _own_layout_first(found, frames) if frames else found


def reasoning_format_of(model: ModelInfo) -> ReasoningFormat | None:
    if model.reasoning_format == DESCRIBED:
        return from_description(model.described_formats["reasoning"], ReasoningFormat)
    if model.reasoning_format in (None, DERIVED):
        return detect_reasoning_format(model).format
    return find_format(str(model.reasoning_format), ReasoningFormat)


def detect_tool_format(model: ModelInfo) -> Detected[ToolFormat]:
    if (frames := _frames_of(model)) is None:
        return Detected(None, "there is no chat template")
    return _detect_tools(frames, registry.installed(registry.FORMATS))


def detect_reasoning_format(model: ModelInfo) -> Detected[ReasoningFormat]:
    return _detect_reasoning(tuple(ModelTemplates(model)), registry.installed(registry.FORMATS))


def opens_reasoning(model: ModelInfo, reasoning: ReasoningFormat) -> bool:
    """Whether the model's prompt does, with thinking on."""
    frames = _frames_of(model)
    return bool(frames and reasoning.state_after(frames.turns.prompt(), None) == "open")


@lru_cache(maxsize=64)
def _turns(probed: ProbedTemplate) -> Turns:
    return Turns(probed)


def _frames_of(model: ModelInfo) -> Frames | None:
    probed = ModelTemplates(model).for_tools
    ends = frozenset(filter(None, map(model.tokenizer.id_to_token, model.end_token_ids)))
    return _frames(probed, detect_reasoning_format(model).format, ends) if probed else None


@lru_cache(maxsize=64)
def _frames(
    probed: ProbedTemplate, reasoning: ReasoningFormat | None, ends: frozenset[str]
) -> Frames:
    return Frames(_turns(probed), reasoning, ends)


@lru_cache(maxsize=64)
def _detect_reasoning(
    templates: tuple[ProbedTemplate, ...], installed: tuple[str, ...]
) -> Detected[ReasoningFormat]:
    text = "".join(each.template.source + "".join(each.samples) for each in templates)
    turns = list(map(_turns, templates))
    written = ["".join(found) for found in map(around_reasoning, turns) if found]
    for group in _candidates(ReasoningFormat, installed):
        for each in group:
            if each.is_used_by(text) and all(each.close in x for x in written if x):
                return Detected(each, "the template writes its markers")
    if derived := next(filter(None, map(derive_reasoning, turns)), None):
        return Detected(derived, "its markers were read off the template")
    return Detected(None, "the template has no reasoning markers")


@lru_cache(maxsize=64)
def _detect_tools(frames: Frames, installed: tuple[str, ...]) -> Detected[ToolFormat]:
    probed = frames.turns.probed
    if not probed.profile.renders_calls:
        return _by_instructions(probed, installed)
    derived = derive_tool_format(frames)
    for group in _candidates(ToolFormat, installed):
        if readers := [each for each in group if misread(each, frames) is None]:
            best = max(
                readers, key=lambda x: (_hints(x, probed.with_tools), _writes_alike(x, frames))
            )
            return Detected(
                _fitted(best, derived, frames), "it reads back the calls that the template writes"
            )
    if derived:
        return Detected(derived, "it was read off the template, and reads its calls back")
    sample = frames.calls(ONE_CALL)[:300]
    return Detected(
        None, f"nothing reads back the calls that the template writes, as in {sample!r}"
    )


def _by_instructions(probed: ProbedTemplate, installed: tuple[str, ...]) -> Detected[ToolFormat]:
    formats = [each for group in _candidates(ToolFormat, installed) for each in group]
    if asked := [each for each in formats if _hints(each, probed.with_tools)]:
        most_specific = max(asked, key=lambda each: len(each.hints))
        return Detected(most_specific, "the template's instructions ask for it")
    if not probed.profile.reads_tools:
        return Detected(
            find_format(_DEFAULT_TOOL_FORMAT, ToolFormat), "the template has no format of its own"
        )
    for each in formats:  # It has code for calls, which fails.
        layout = each.layouts[0]
        markers = words(layout.open + layout.call_close + layout.close)
        if len(markers) > 2 and all(marker in probed.template.source for marker in markers):
            return Detected(each, "the template holds its markers")
    return Detected(None, "the template takes tools, but neither writes calls nor says how to")


def _hints(tool_format: ToolFormat, prompt: str) -> int:
    return len(tool_format.hints) * all(hint in prompt for hint in tool_format.hints)


def _is_written(layout: Layout, frames: Frames) -> bool:
    """Up to the value: what some templates leave after it is a slip of their own."""
    start = str(layout.write(_SAMPLE)).partition(VALUE)[0].lstrip().replace("'", '"')
    return frames.calls(ONE_CALL).replace("'", '"').startswith(start)


def _writes_alike(tool_format: ToolFormat, frames: Frames) -> int:
    written = [_is_written(layout, frames) for layout in tool_format.layouts]
    return any(written) + written[0]


def _own_layout_first(found: ToolFormat, frames: Frames) -> ToolFormat:
    layouts = sorted(found.layouts, key=lambda x: x.bare or not _is_written(x, frames))
    return found if found.layouts[0].bare else replace(found, layouts=tuple(layouts))


def _fitted(known: ToolFormat, derived: ToolFormat | None, frames: Frames) -> ToolFormat:
    """With the template's framing of text, and its whitespace, which a grammar must follow."""
    known = _own_layout_first(known, frames)
    if derived is None or isinstance(frames.reasoning, Harmony):
        return known
    if derived.text_open.strip():
        known = replace(known, text_open=derived.text_open, text_closers=derived.text_closers)
    usual, own = known.layouts[0], derived.layouts[0]
    if (
        _writes_alike(known, frames)
        or own.bare
        or usual.first_word not in own.open + own.call_open
        or known.history_id
    ):
        return known
    own = replace(own, parallel=usual.parallel, marker=usual.first_word)
    return replace(known, layouts=(own, *known.layouts))


def _formats(name: str, kind: type[F]) -> list[F]:
    """A name may stand for both a tool format and a reasoning format."""
    found = registry.load(registry.FORMATS, name)
    return [x for x in (found if isinstance(found, tuple) else (found,)) if isinstance(x, kind)]


def _candidates(kind: type[F], installed: tuple[str, ...]) -> Iterator[list[F]]:
    """The built-in formats, and only if those will not do, the plugins'."""
    own = registry.installed(registry.FORMATS, distribution="tokenlane")
    yield [found for name in own for found in _formats(name, kind)]
    plugins: list[F] = []
    for name in (name for name in installed if name not in own):
        try:
            plugins += (replace(found, name=name) for found in _formats(name, kind))
        except ConfigError as error:
            logger.warning("A format is left out of detection: %s", error)
    yield plugins
