"""A stream of events, put together."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenlane.pipeline.events import (
    Event,
    PromptLogprobs,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
)

_KEPT_OF_A_PROMPT = 256  # tokens, as a sample for the inspector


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


def without_tokens(events: Iterable[Event]) -> Iterator[Event]:
    """For keeping. Logprobs take gigabytes, and to free those at once stalls the event loop."""
    for event in events:
        if isinstance(event, Text | Reasoning) and event.tokens and event.tokens[0].logprobs:
            yield type(event)(event.text)
        elif isinstance(event, PromptLogprobs):
            yield PromptLogprobs(event.tokens[:_KEPT_OF_A_PROMPT])
        else:
            yield event
