"""Finds what a template does with tools, calls and their results."""

import json
from typing import Any

from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.templates.probed_template import (
    PLACE,
    SAMPLE_CALL,
    SAMPLE_FUNCTION,
    SAMPLE_TOOL,
    ProbedTemplate,
    turns,
)
from tokenlane.processors.templates.profile import UNIONS


def probe_tools(probed: ProbedTemplate) -> None:
    probed.with_tools = probed.attempt(turns("user"), {"tools": [SAMPLE_TOOL]})
    if SAMPLE_CALL.name not in probed.with_tools:
        probed.learn(reads_tools=False)
        return
    probed.tools = [SAMPLE_TOOL]
    alone = probed.keeps(turns("system")) and SAMPLE_CALL.name in probed.samples[-1]
    probed.learn(takes_system_alone=probed.profile.takes_system_alone and alone)
    bare = {"type": "function", "function": {"name": SAMPLE_CALL.name}}
    probed.learn(needs_tool_descriptions=not probed.attempt(turns("user"), {"tools": [bare]}))

    def shows(parameters: dict[str, Any]) -> bool:
        tool = {"type": "function", "function": SAMPLE_FUNCTION | {"parameters": parameters}}
        return "probe_key" in probed.attempt(turns("user"), {"tools": [tool]})

    def holding(place: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": {"place": place | {"description": "Where."}}}

    inner = {"type": "object", "properties": {"probe_key": PLACE["place"]}}
    nests = shows(holding(inner))
    probed.learn(
        follows_references=shows(holding({"$ref": "#/$defs/a"}) | {"$defs": {"a": inner}}),
        lost_unions=frozenset(x for x in UNIONS if not shows({"type": "object", x: [inner]})),
        lost_inner_unions=frozenset(
            x for x in UNIONS if nests and not shows(holding({x: [inner]}))
        ),
    )


def probe_calls(probed: ProbedTemplate) -> None:
    as_text = ToolCall(
        id=SAMPLE_CALL.id, name=SAMPLE_CALL.name, arguments=json.dumps(SAMPLE_CALL.arguments)
    )
    with_object, object_form = _best_rendering(probed, SAMPLE_CALL)
    with_string, string_form = _best_rendering(probed, as_text)
    takes_string = str(as_text.arguments) in with_string
    if with_object and not (takes_string and repr(SAMPLE_CALL.arguments) in with_object):
        either = takes_string and with_string == with_object
        probed.learn(arguments="either" if either else "object", no_content=object_form)
    elif takes_string:
        probed.call = as_text
        probed.learn(arguments="string", no_content=string_form)
    else:
        probed.learn(renders_calls=False)
        return
    call = probed.call
    second = ToolCall(id="z9Y8x7W6v", name="probe_other", arguments=call.arguments)
    long_id = ToolCall(id="call_0123456789abcdef", name=call.name, arguments=call.arguments)
    both = probed.attempt(probed.exchange(call) + probed.exchange(call, content="Probe-text")[1:])
    probed.learn(
        text_beside_calls="Probe-text" in both and both.count("Probe-value") > 1,
        calls_need_tools="Probe-value"
        not in probed.attempt(probed.exchange(call), {"tools": None}),
        needs_user=probed.profile.needs_user
        or "Probe-value" not in probed.attempt(probed.exchange(call)[1:]),
        parallel_calls=second.name in probed.attempt(probed.exchange(call, second)),
        short_ids=not probed.attempt(probed.exchange(long_id)),
        prints_call_ids=call.id in probed.attempt(probed.exchange(call)[:2]),
    )


def _best_rendering(probed: ProbedTemplate, call: ToolCall) -> tuple[str, str]:
    """The shortest: the others have the word None in them, or an empty extra turn."""
    tried = [
        (probed.attempt(probed.exchange(call), no_content=form), form)
        for form in ("empty", "null", "absent")
    ]
    shown = [(text, form) for text, form in tried if "Probe-value" in text]
    return min(shown, key=lambda pair: len(pair[0]), default=("", "empty"))


def probe_results(probed: ProbedTemplate) -> None:
    orphans = probed.keeps(turns("user", "assistant", "tool", "tool"))
    answers = (
        probed.keeps(probed.exchange(probed.call)) if probed.profile.renders_calls else orphans
    )
    probed.learn(renders_results=answers, orphan_results=orphans)
