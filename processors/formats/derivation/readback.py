"""Whether a format reads the calls that a template writes, exactly and with nothing left over."""

import ast
import json
import re
from typing import Any

from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.arguments import KeywordArguments
from tokenlane.processors.formats.bodies import NamedBody
from tokenlane.processors.formats.call_parser import AnswerParser
from tokenlane.processors.formats.derivation.frames import Frames
from tokenlane.processors.formats.derivation.turns import (
    IDS,
    NAME,
    ONE_CALL,
    OTHER_NAME,
    TOOLS,
    VALUE,
    Call,
)
from tokenlane.processors.formats.harmony import Harmony
from tokenlane.processors.formats.source import Source, finish
from tokenlane.processors.formats.tool_format import ToolFormat

_EVERY_TYPE = {
    "probe_a": "7",
    "probe_c": -45,
    "probe_d": 6.5,
    "probe_e": True,
    "probe_f": ["x", "y"],
    "probe_g": {"probe_n": 8},
}
_AWKWARD = ("Größe 帆 😀", 'a "b" c', "it's", "a\nb", "a\\b, (c) {d} [e] <f> & g")
ANY_CALLS: list[list[Call]] = [
    ONE_CALL,
    [(NAME, {})],
    [(NAME, _EVERY_TYPE)],
    [(NAME, {"probe_a": VALUE, "probe_h": None})],
    *([(NAME, {"probe_a": text, "probe_b": VALUE})] for text in _AWKWARD),
]
TWO_CALLS: list[Call] = [*ONE_CALL, (OTHER_NAME, {"probe_b": VALUE})]


def misread(tool_format: ToolFormat, frames: Frames) -> str | None:
    """The first rendering that it gets wrong."""
    for calls in [*ANY_CALLS, *[TWO_CALLS] * frames.turns.profile.parallel_calls]:
        text = frames.calls(calls)
        if isinstance(frames.reasoning, Harmony):
            text = _Answer.of(frames.reasoning, text)
        if not reads(tool_format, text, calls) and not _is_garbled(tool_format, calls, frames):
            return text
    return None


def check_description(tool_format: ToolFormat) -> None:
    """An operator's format must at least read what it writes itself."""
    if not all(tool_format.text_closers):
        raise ConfigError("`format.text_closers` holds an empty text")
    for place, layout in enumerate(tool_format.layouts):
        if not (layout.open + layout.call_open).lstrip().startswith(layout.marker):
            raise ConfigError(f"`format.layouts[{place}].marker` must begin its opening")
        for calls in [*ANY_CALLS[:3], *[TWO_CALLS] * layout.parallel]:
            text = str(layout.write([ToolCall(id=IDS[0], name=x, arguments=y) for x, y in calls]))
            if not reads(tool_format, text, calls):
                raise ConfigError(f"`format.layouts[{place}]` cannot read its own {text!r}")


def reads(tool_format: ToolFormat, text: str, calls: list[Call]) -> bool:
    parser = AnswerParser(tool_format, TOOLS, tolerant=False)
    _, content, found = collect(parser.feed(text) + parser.finish(cut=False))
    try:
        read = [(start.name, json.loads(arguments)) for start, arguments in found]
    except ValueError:
        return False
    return not content.strip() and _exact(read) == _exact(calls)


def _exact(calls: Any) -> str:
    return json.dumps(calls, sort_keys=True)


def _is_garbled(tool_format: ToolFormat, calls: list[Call], frames: Frames) -> bool:
    """Where the template itself loses a value, no format is at fault."""
    text, arguments = frames.calls(calls), calls[0][1]
    if len(calls) > 1 or len(arguments) < 2:
        return False
    if "probe_h" in arguments and text == frames.calls(ONE_CALL):  # It leaves nulls out.
        return True
    # Calls in Python's syntax are put together by hand, often with no quotes or no escapes.
    bodies = [layout.body for layout in tool_format.layouts]
    if any(isinstance(x, NamedBody) and isinstance(x.arguments, KeywordArguments) for x in bodies):
        return _exact(_as_python(text[text.find(NAME) : text.rfind(")") + 1])) != _exact(arguments)
    return False


def _as_python(call: str) -> dict[Any, Any] | None:
    constants = {"true": "True", "false": "False", "null": "None"}
    try:
        tree = ast.parse(re.sub("|".join(constants), lambda x: constants[x[0]], call), mode="eval")
        keywords = tree.body.keywords if isinstance(tree.body, ast.Call) else []
        return {each.arg: ast.literal_eval(each.value) for each in keywords}
    except (SyntaxError, ValueError):
        return None


class _Answer:
    """Keeps what a reasoning format passes on to the tool parser."""

    spaced = False

    def __init__(self) -> None:
        self.pieces: list[str] = []

    @classmethod
    def of(cls, harmony: Harmony, text: str) -> str:
        finish(harmony.read(Source.of(text), sink := cls(), "optional"))
        return "".join(sink.pieces)

    def answer(self, text: str) -> None:
        self.pieces.append(text)

    reasoning = answer

    def framing(self, text: str) -> None:
        pass
