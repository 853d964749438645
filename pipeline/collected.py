"""A stream of events, put together."""

from collections.abc import Iterable
from typing import NamedTuple

from tokenlane.pipeline.events import Event, Reasoning, Text, ToolCallArguments, ToolCallStart


class Collected(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[ToolCallStart, str]]  # each with its arguments


def collect(events: Iterable[Event]) -> Collected:
    reasoning: list[str] = []
    text: list[str] = []
    calls: list[tuple[ToolCallStart, list[str]]] = []
    for event in events:
        match event:
            case Reasoning():
                reasoning.append(event.text)
            case Text():
                text.append(event.text)
            case ToolCallStart():
                calls.append((event, []))
            case ToolCallArguments():
                calls[event.index][1].append(event.text)
    joined = [(start, "".join(fragments)) for start, fragments in calls]
    return Collected("".join(reasoning), "".join(text), joined)
