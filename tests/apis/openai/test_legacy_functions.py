"""`functions` and `function_call`, which older clients still send."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.conversations import TIDE, user

FUNCTION = {"name": "lookup_tide", "arguments": '{"harbor": "Brest", "days": 1}'}
CALL = f'<tool_call>\n{{"name": "lookup_tide", "arguments": {FUNCTION["arguments"]}}}\n</tool_call>'


def chat(server, *history, **fields):
    return server.http.post(
        "/v1/chat/completions", json={"messages": [user("Hi"), *history]} | fields
    )


def test_a_call_has_the_legacy_shape_whole_and_streamed(scripted):
    scripted.executor.script = [CALL, CALL]
    reply = chat(scripted, functions=[TIDE["function"]])
    (choice,) = ChatCompletion.model_validate_json(reply.text, strict=True).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == FUNCTION
    stream = chat(scripted, functions=[TIDE["function"]], stream=True).text.split("\n\n")[:-2]
    chunks = [
        ChatCompletionChunk.model_validate_json(x[6:], strict=True).choices[0] for x in stream
    ]
    pieces = [x.delta.function_call for x in chunks if x.delta.function_call]
    assert {key: "".join(getattr(x, key) or "" for x in pieces) for key in FUNCTION} == FUNCTION
    assert chunks[-1].finish_reason == "function_call"


@pytest.mark.parametrize(
    ("legacy", "choice"),
    [
        ("auto", "auto"),
        ("none", "none"),
        ({"name": "lookup_tide"}, {"function": {"name": "lookup_tide"}}),
    ],
)
def test_the_model_gets_what_it_would_with_tools(scripted, legacy, choice):
    scripted.executor.script = [CALL]
    history = [
        {"role": "assistant", "function_call": FUNCTION},
        {"role": "function", "name": "lookup_tide", "content": "Low"},
    ]
    chat(scripted, *history * 2, functions=[TIDE["function"]], function_call=legacy)
    history = [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": FUNCTION}]},
        {"role": "tool", "tool_call_id": "a", "content": "Low"},
    ]
    chat(scripted, *history * 2, tools=[TIDE], tool_choice=choice, parallel_tool_calls=False)
    old, new = scripted.executor.requests
    assert old.token_ids == new.token_ids
    assert (old.constraint and old.constraint.grammars) == (
        new.constraint and new.constraint.grammars
    )
