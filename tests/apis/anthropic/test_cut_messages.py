"""Wherever the output is cut, whole and streamed replies are equal, and can be sent back."""

import json
import random

import pytest
from jiter import from_json

from support.conversations import assistant, user
from support.messages import TIDE, both, create, events_of, post, result
from tokenlane.apis.anthropic.tool_input import ToolInput

ARGUMENTS = r'{"harbor": "😀\ud83e\udd80\", \ud83e}\\", "days": 21, "x": {"y": ["]", null]} }'
WHOLE = {"harbor": '😀🦀", \ufffd}\\', "days": 21, "x": {"y": ["]", None]}}
CALL = f'<tool_call>\n{{"name": "lookup_tide", "arguments": {ARGUMENTS}}}\n</tool_call>'


def written(fragments, eager):
    writer = ToolInput(eager=eager)
    return "".join([*map(writer.feed, fragments), writer.close()])


@pytest.mark.parametrize("eager", [False, True])
def test_a_cut_call_has_its_whole_members(eager):
    for length in range(len(ARGUMENTS) + 1):
        text = written([ARGUMENTS[:length]], eager)
        assert text == written(ARGUMENTS[:length], eager)
        found = from_json(text.encode())
        if eager and "harbor" in found:
            assert WHOLE["harbor"].startswith(found.pop("harbor"))
        assert all(WHOLE[key] == value for key, value in found.items())
    assert json.loads(text) == WHOLE


@pytest.mark.parametrize("eager", [False, True])
def test_whatever_a_plugin_writes_becomes_an_object(eager):
    assert json.loads(written(["[1]"], eager)) == {"incomplete_arguments": "[1]"}
    found = json.loads(written(['{"a": 1, b: 2}'], eager))
    assert found == {"a": 1, "incomplete_arguments": "b: 2}"}
    deep = '{"a":' + "[" * 300 + "]" * 300 + "}"
    assert list(from_json(written([deep], eager).encode())) == ["incomplete_arguments"]
    chance = random.Random(0)
    signs = [*'{}[]",:\\ 1\n', '"k":', '"k":"', '"v"', r"\ud83e", r"\x", "1e999"]
    for _ in range(3000):
        text = chance.choice(["{", '{"k":', ""]) + "".join(chance.choices(signs, k=9))
        assert isinstance(from_json(written([text], eager).encode()), dict), text
        assert written(text, eager) == written([text], eager), text


@pytest.mark.parametrize(
    ("tool", "headers", "eager"),
    [
        (TIDE, {}, False),
        (TIDE | {"eager_input_streaming": True}, {}, True),
        (TIDE, {"anthropic-beta": "a,fine-grained-tool-streaming-2025-05-14"}, True),
    ],
)
def test_a_long_string_streams_if_asked(scripted, tool, headers, eager):
    scripted.executor.script = [CALL.replace("😀", "word " * 40)]
    events = events_of(post(scripted, headers=headers, tools=[tool], stream=True))
    pieces = [x["delta"]["partial_json"] for x in events if x["type"] == "content_block_delta"]
    assert sum("word" in piece for piece in pieces) == (40 if eager else 1)
    assert eager or pieces[0] == ""


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_replay(scripted, stride, eager):
    executor, chance = scripted.executor, random.Random(0)
    executor.script = [script := f"<think>Hm so.</think>Wait.{CALL}{CALL}"]
    length = len(executor.model.tokenizer.encode(script).ids)
    fields = {
        "tools": [TIDE | {"eager_input_streaming": eager}],
        "thinking": {"type": "adaptive", "display": "omitted" if eager else "summarized"},
    }
    for limit in (*range(1, length, stride), length + 1):
        executor.tokens_per_step = chance.choice([1, 3, 1000])
        message = both(scripted, max_tokens=limit, **fields)
        assert message["stop_reason"] == ("tool_use" if limit > length else "max_tokens")
        calls = [block for block in message["content"] if block["type"] == "tool_use"]
        results = [result(id=each["id"]) for each in calls if chance.random() < 0.7]
        for following in ([user(results or "Go on")], []):
            turns = [user("Hi"), assistant(message["content"]), *following]
            create(scripted, messages=turns, max_tokens=1, **fields)
    assert [each["input"] for each in calls] == [WHOLE, WHOLE]
