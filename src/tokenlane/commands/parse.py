"""tokenlane parse"""

from argparse import Namespace
from typing import Any, Literal

from msgspec import Struct

from tokenlane.apis.http.body import convert
from tokenlane.apis.openai.chat.tools import read_tools
from tokenlane.commands.lines import answer_lines
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.events import (
    Finished,
    Text,
)
from tokenlane.pipeline.output_chain import OpenChain, Stream
from tokenlane.processors.formats.detection import find_format
from tokenlane.processors.formats.reasoning_format import ReasoningFormat
from tokenlane.processors.formats.tool_format import ToolFormat
from tokenlane.processors.output.parse_tools import Parsing
from tokenlane.processors.output.split_reasoning import Splitting


class _Case(Struct):
    output: str | list[str]
    tool_format: str = "none"
    reasoning_format: str = "none"
    prompt_opens_reasoning: bool = False
    tools: list[dict[str, Any]] = []
    finish: Literal["stop", "length"] = "stop"


def run(options: Namespace) -> int:
    return answer_lines(replay, strict=options.strict)


def replay(fields: dict[str, Any]) -> dict[str, Any]:
    case = convert(fields, _Case)
    chain = OpenChain(_streams(case))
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


def _streams(case: _Case) -> list[tuple[str, Stream]]:
    streams: list[tuple[str, Stream]] = []
    # Harmony's calls are messages, which its reasoning format takes apart.
    reasoning = "harmony" if case.tool_format == "harmony" else case.reasoning_format
    try:
        if reasoning != "none":
            found = find_format(reasoning, ReasoningFormat)
            splitting = Splitting(
                found, "open" if case.prompt_opens_reasoning else "optional", True
            )
            streams.append(("split_reasoning", splitting))
        if case.tool_format != "none":
            tool_format = find_format(case.tool_format, ToolFormat)
            if tools := read_tools(case.tools):
                streams.append(("parse_tools", Parsing(tool_format, tools)))
    except ConfigError as error:
        raise RequestError(str(error)) from None
    return streams
