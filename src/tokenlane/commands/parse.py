"""tokenlane parse"""

from argparse import Namespace
from typing import Any, Literal

from msgspec import Struct

from tokenlane.apis.http.body import convert
from tokenlane.apis.openai.chat.tools import read_tools
from tokenlane.commands.flags import deployment_of
from tokenlane.commands.lines import answer_lines
from tokenlane.commands.start_up import gc_paused
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.events import (
    Finished,
    Text,
)
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.output_chain import OpenChain, Stream
from tokenlane.pipeline.request import ReasoningState
from tokenlane.pipeline.selection import select_model
from tokenlane.processors.formats.detection import (
    F,
    detect_tool_format,
    find_format,
    opens_reasoning,
    reasoning_format_of,
    tool_format_of,
)
from tokenlane.processors.formats.reasoning_format import ReasoningFormat
from tokenlane.processors.formats.tool_format import ToolFormat
from tokenlane.processors.output.parse_tools import Parsing
from tokenlane.processors.output.split_reasoning import Splitting
from tokenlane.wiring import build_models


class _Case(Struct):
    output: str | list[str]
    tool_format: str | None = None
    reasoning_format: str | None = None
    prompt_opens_reasoning: bool | None = None
    tools: list[dict[str, Any]] = []
    finish: Literal["stop", "length"] = "stop"


def run(options: Namespace) -> int:
    if not (options.model or options.config):
        if options.chat_template:
            raise ConfigError("`--chat-template` needs a MODEL, for its tokens")
        return answer_lines(replay, strict=options.strict)
    with gc_paused():
        models = build_models(deployment_of(options), options.config)
    first = next((each for each in models if each.info.task == "generate"), None)
    if first is None:
        raise ConfigError("`parse` needs a model that generates")

    def answer(fields: dict[str, Any]) -> dict[str, Any]:
        named = "model" in fields and len(models) > 1
        model = select_model(models, str(fields["model"])) if named else first
        return replay(fields, model.info)

    return answer_lines(answer, strict=options.strict)


def replay(fields: dict[str, Any], model: ModelInfo | None = None) -> dict[str, Any]:
    """The model's formats stand in for those that the line does not name."""
    case = convert(fields, _Case)
    chain = OpenChain(_streams(case, model))
    chunks = [case.output] if isinstance(case.output, str) else case.output
    events = [event for chunk in chunks for event in chain.feed(Text(chunk))]
    events += chain.feed(Finished(case.finish))
    reasoning, content, calls = collect(events)
    return {
        "reasoning": reasoning or None,
        "content": content or None,
        "tool_calls": [{"name": start.name, "arguments": arguments} for start, arguments in calls],
        "finish_reason": "tool_calls" if calls and case.finish == "stop" else case.finish,
    }


def _streams(case: _Case, model: ModelInfo | None) -> list[tuple[str, Stream]]:
    streams: list[tuple[str, Stream]] = []
    try:
        # Harmony's calls are messages, which its reasoning format takes apart.
        named = "harmony" if case.tool_format == "harmony" else case.reasoning_format
        own = model and model.reasoning_format and reasoning_format_of(model)
        reasoning = _format(named, ReasoningFormat, own or None)
        calls = _format(
            case.tool_format,
            ToolFormat,
            tool_format_of(model) if model and model.tool_format else None,
        )
    except ConfigError as error:
        raise RequestError(str(error)) from None
    if reasoning:
        opened = case.prompt_opens_reasoning
        if opened is None and model and named is None:  # Whether thinking was on is not known.
            opened = opens_reasoning(model, reasoning) and reasoning.close in "".join(case.output)
        state: ReasoningState = "open" if opened else "optional"
        streams.append(("split_reasoning", Splitting(reasoning, state, True)))
    tools = read_tools(case.tools) if calls else []
    if calls and (tools or calls.frames_text):
        streams.append(("parse_tools", Parsing(calls, tools or [])))
    elif model and case.tools and case.tool_format is None:
        reason = detect_tool_format(model).reason
        raise RequestError(f"This model has no tool format: {reason}.", param="tools")
    return streams


def _format(name: str | None, kind: type[F], default: F | None) -> F | None:
    return default if name is None else None if name == "none" else find_format(name, kind)
