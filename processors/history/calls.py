"""Past tool calls and their results."""

import re
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenlane.pipeline.prompt import MarkedText, join_texts
from tokenlane.pipeline.request import Message, ToolCall
from tokenlane.processors.formats.arguments import INCOMPLETE, dump
from tokenlane.processors.formats.tool_format import ToolFormat
from tokenlane.processors.templates.profile import Profile

RESULT_TAGS = ("<tool_response>", "</tool_response>")


def fit_calls(messages: list[Message], profile: Profile, tool_format: ToolFormat) -> list[Message]:
    fitted: list[Message] = []
    earlier_calls = 0
    for turn, results in _exchanges(messages):
        if not (turn.tool_calls or results):
            fitted.append(turn)
            continue
        calls = turn.tool_calls or []
        _fit_ids(calls, results, profile, tool_format, earlier_calls)
        for call in calls:
            call.arguments = _fit_arguments(call, profile)
        for single, its_results in _split(turn, results, profile):
            fitted += _fit_turn(single, profile, tool_format, earlier_calls)
            native = profile.renders_results if single.tool_calls else profile.orphan_results
            fitted += its_results if native else _as_user_message(its_results)
        earlier_calls += len(calls)
    return fitted


def _exchanges(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it."""
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role != "tool":
            exchanges.append((message, []))
        elif exchanges:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((_as_user_message([message])[0], []))
    return exchanges


def _fit_ids(
    calls: list[ToolCall],
    results: list[Message],
    profile: Profile,
    tool_format: ToolFormat,
    earlier_calls: int,
) -> None:
    unanswered = list(results)
    for index, call in enumerate(calls):
        matching = [r for r in unanswered if r.tool_call_id == call.id]
        matching = matching or [r for r in unanswered if not (r.tool_call_id and call.id)]
        if tool_format.history_id:
            # A template that writes these ids itself counts within the turn.
            counts_itself = profile.renders_calls and not profile.prints_call_ids
            number = index if counts_itself else earlier_calls + index
            call.id = tool_format.history_id.format(name=call.name, index=number)
        call.id = call.id or f"call{earlier_calls + index:05}"
        for result in matching[:1]:
            result.tool_call_id = call.id
            unanswered = [other for other in unanswered if other is not result]
    # Most templates print no ids, so only their order pairs results with calls.
    places = {call.id: index for index, call in reversed(list(enumerate(calls)))}
    results.sort(key=lambda result: places.get(result.tool_call_id or "", len(calls)))
    if profile.short_ids or tool_format.short_ids:
        for call in calls:
            call.id = _short_id(call.id)
        for result in results:
            result.tool_call_id = _short_id(result.tool_call_id or "")


def _short_id(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return sha256(call_id.encode()).hexdigest()[:9]


def _fit_arguments(call: ToolCall, profile: Profile) -> str | dict[str, Any]:
    value: Any = call.arguments
    try:
        for _ in range(2):  # Some clients encode them twice.
            if isinstance(value, str):
                value = msgspec.json.decode(value) if value.strip() else None
    except (msgspec.DecodeError, RecursionError):
        value = call.arguments
    value = {} if value is None else value
    if not isinstance(value, dict):  # A client cannot mend a call that the token limit has cut.
        value = {INCOMPLETE: call.arguments}
        return dump(value) if profile.arguments == "string" else value
    if profile.arguments != "string":
        return value
    as_sent = isinstance(call.arguments, str) and call.arguments.lstrip().startswith("{")
    return call.arguments if as_sent else dump(value)


def _split(
    turn: Message, results: list[Message], profile: Profile
) -> list[tuple[Message, list[Message]]]:
    """One turn per call, each with its result, for a template that takes no more."""
    if profile.parallel_calls or not turn.tool_calls:
        return [(turn, results)]
    singles: list[tuple[Message, list[Message]]] = []
    for call in turn.tool_calls:
        own = [result for result in results if result.tool_call_id == call.id][:1]
        results = [result for result in results if not own or result is not own[0]]
        single = Message(role="assistant") if singles else replace(turn)
        single.tool_calls = [call]
        singles.append((single, own))
    singles[-1][1].extend(results)
    return singles


def _fit_turn(
    turn: Message, profile: Profile, tool_format: ToolFormat, earlier_calls: int
) -> list[Message]:
    if not turn.tool_calls:
        return [turn]
    if turn.text and turn.reasoning and not profile.reasoning_beside_text:
        turn.reasoning, turn.content = f"{turn.reasoning}\n\n{turn.text}", None
    if profile.renders_calls and (profile.text_beside_calls or not str(turn.text).strip()):
        return [turn]
    # Results must follow a real turn of calls, and calls cannot stand inside a text's framing.
    if profile.renders_calls and (profile.alternates or tool_format.frames_text):
        return [replace(turn, tool_calls=None), replace(turn, content=None, reasoning=None)]
    layout = tool_format.layouts[0]
    written = layout.write(turn.tool_calls, earlier_calls)
    turn.content, turn.tool_calls = join_texts(layout.lead, turn.text, written), None
    return [turn]


def _as_user_message(results: list[Message]) -> list[Message]:
    start, end = map(MarkedText.trusted, RESULT_TAGS)
    wrapped = [join_texts("\n", start, result.text, end) for result in results]
    return [Message(role="user", content=join_texts("\n", *wrapped))] if results else []
