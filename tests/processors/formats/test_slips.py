"""Mistakes that real models make in their calls, and what the client gets for each."""

import json
import random

import pytest

from support.conversations import tool
from tokenlane import ToolCall, ToolFormat
from tokenlane.commands.parse import replay
from tokenlane.pipeline import registry
from tokenlane.processors.formats.detection import find_format
from tokenlane.processors.formats.framing import words

FORMATS = [name for name in registry.installed(registry.FORMATS) if "think" not in name]
TYPES = {"text": "string", "count": "integer", "items": "array", "table": "object"}
TOOLS = [tool("f", **{key: {"type": kind} for key, kind in TYPES.items()})]
DSML = '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="%s" string="%s">%s</｜DSML｜parameter>'
DSML += "\n</｜DSML｜invoke>"
QWEN = "<function=f>\n<parameter=%s>\n%s\n</parameter>\n</function>\n</tool_call>"


def parsed(output, name, **fields):
    def read(chunks):
        return replay({"output": chunks, "tool_format": name, "tools": TOOLS, **fields})

    result = read(output)
    assert read(list(output)) == result
    return result["content"], [json.loads(call["arguments"]) for call in result["tool_calls"]]


def gemma(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("Q", '<|"|>')


@pytest.mark.parametrize(
    ("name", "output", "arguments"),
    [
        ("qwen3_coder", QWEN % ("text", "a"), {"text": "a"}),
        ("qwen3_coder", "<tool_call>\n" + QWEN % ("count", ""), {}),
        ("qwen3_coder", "<tool_call>\n" + QWEN % ("items", " "), {}),
        ("qwen3_coder", "<tool_call>\n" + QWEN % ("text", ""), {"text": ""}),
        ("qwen3_coder", "<tool_call>\n" + QWEN % ("count", "1E999"), {"count": float("inf")}),
        ("hermes", '{"name": "f", "arguments": {"count": 1}}\n</tool_call>', {"count": 1}),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"text": "a "b" c"}}',
            {"text": 'a "b" c'},
        ),
        ("glm", "f<arg_key>count</arg_key><arg_value>1</arg_value></tool_call>", {"count": 1}),
        ("qwen3_coder", "<tool_call>\n" + QWEN % ("input", '{"count": 1}'), {"count": 1}),
        ("qwen3_coder", "<tool_call>\n" + QWEN % ("input", '{"x": 1}'), {"input": {"x": 1}}),
        ("deepseek_dsml", DSML % ("text", "true", "2"), {"text": "2"}),
        ("deepseek_dsml", DSML % ("count", "true", "2"), {"count": 2}),
        ("deepseek_dsml", DSML % ("arguments", "false", '{"text": "a"}'), {"text": "a"}),
        ("deepseek_dsml", DSML % ("input", "true", '{"text": "a"}'), {"text": "a"}),
        ("deepseek_v31", "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>", {}),
        ("kimi_k2", "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}", {}),
        ("minimax_m2", '<invoke name="f">\n</invoke>\n</minimax:tool_call>', {}),
        ("gemma4", "<|tool_call>:f{count:1}<tool_call|>", {"count": 1}),
        ("gemma4", "<|tool_call>f{count:1}<tool_call|>", {"count": 1}),
        ("gemma4", "call:f{count:1}<tool_call|>", {"count": 1}),
        ("gemma4", gemma("{table:{06:30:QgoQ,a=b:1}}"), {"table": {"06:30": "go", "a=b": 1}}),
        ("gemma4", gemma('{count=1,items=["b"]}'), {"count": 1, "items": ["b"]}),
        (
            "pythonic",
            "[f(items={'a', 'b'}, table={'a': {1}})]",
            {"items": ["a", "b"], "table": {"a": [1]}},
        ),
        ("pythonic", "[f(items=set(), table={})]", {"items": [], "table": {}}),
        (
            "pythonic",
            r"""[f(items=[f'a', r'\d\n', b"c", Rb'\t'])]""",
            {"items": ["a", r"\d\n", "c", r"\t"]},
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"items": [1, "a', {"items": [1, "a"]}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"count": 1, "text": ', {"count": 1}),
    ],
)
def test_slips_with_one_reading(name, output, arguments):
    assert parsed("Aye.\n" + output, name) == ("Aye.", [arguments])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", f"Like so:\n```xml\n{QWEN % ('text', 'a')}\n```"),
        ("qwen3_coder", f"Like so:\n~~~\n{QWEN % ('text', 'a')}\n~~~"),
        ("qwen3_coder", "Like `<function=f></function>` here."),
        ("gemma4", "Usage:\ncall:f{} runs it"),
        ("hermes", '{"name": "f", "arguments": {}}'),
    ],
)
def test_a_call_without_its_opener_may_be_only_a_mention(name, text):
    assert parsed(text, name) == (text, [])


GOOD = '{"name": "f", "arguments": {"count": 1}}'


@pytest.mark.parametrize(
    ("name", "output", "unread"),
    [
        ("lfm2", "<|tool_call_start|>[f(count=2*3), f(count=1)]<|tool_call_end|>", "*3)"),
        ("mistral", f"[TOOL_CALLS][{GOOD.replace('1', '')}, {GOOD}]", "}}"),
        ("gemma4", gemma("{text:12:30}") + gemma("{count:1}"), ":30}"),
        (
            "qwen3_coder",
            f"<tool_call>{QWEN % ('items', '[1] or so')}<tool_call>{QWEN % ('count', 1)}",
            "or so",
        ),
    ],
)
def test_broken_arguments_say_so_and_the_next_call_is_read(name, output, unread):
    content, (broken, good) = parsed(output, name)
    assert (content, broken["incomplete_arguments"], good) == (None, unread, {"count": 1})


@pytest.mark.parametrize("key", ["dc:title", "http://x.y/z?q", "a=b,c", "a b"])
def test_gemma_keys_that_a_tool_declares_may_hold_anything(key):
    tools = [tool("f", **{"a": {}, key: {"type": "integer"}})]
    assert parsed(gemma(f"{{{key}:1}}"), "gemma4", tools=tools) == (None, [{key: 1}])


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "harmony"])
@pytest.mark.parametrize("place", range(3))
def test_a_bad_call_does_not_take_its_neighbours_with_it(name, place):
    good = [ToolCall(id="a1B2c3D4e", name="f", arguments={"count": n}) for n in (1, 2)]
    calls = [
        *good[:place],
        ToolCall(id="a1B2c3D4e", name="paint", arguments={"text": "a"}),
        *good[place:],
    ]
    for layout in find_format(name, ToolFormat).layouts:
        content, found = parsed(str(layout.write(calls)), name)
        assert found == [{"count": 1}, {"count": 2}] and "paint" in content


NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("start", "reasoning"),
    [
        (f"<|channel|>commentary??{NEXT}", None),
        (f"<|channel|>commentary to=assistant{NEXT}", None),
        (f"<|channel|>analysis Let me see.{NEXT}", "Let me see."),
        (f"<|channel|>analysis?<|message|>Hm.{NEXT}", "Hm."),
        ("<|channel|>analysis<|message|>Hm.<|start|>assistant", "Hm."),
        (f"<|channel|>??<|message|>Hm.{NEXT}", "Hm."),
    ],
)
@pytest.mark.parametrize("final", ["final<|message|>", "final "])
def test_a_garbled_harmony_header_is_never_content(start, reasoning, final):
    output = f"{start}<|channel|>{final}Noon."
    for chunks in (output, list(output)):
        result = replay({"output": chunks, "tool_format": "harmony", "tools": TOOLS})
        assert (result["reasoning"], result["content"]) == (reasoning, "Noon.")


NOISE = [*"{}[]()<>\"'\\,:=\n a1\xa0", "r'", "null", "\\u12"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_finished_calls_arguments_are_always_a_json_object(name):
    rng, tool_format, found = random.Random(name), find_format(name, ToolFormat), 0
    markers = [word for framing in tool_format.framings() for word in words(framing)]
    arguments = {"text": 'a"b', "count": 1, "items": [1, ["x"]], "table": {"k": {"l": None}}}
    for _ in range(400):
        call = ToolCall(id="a1B2c3D4e", name="f", arguments=arguments)
        text = str(rng.choice(tool_format.layouts).write([call, call]))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(NOISE + markers) + text[at + rng.choice([0, 1, 5, 999]) :]
        for call in replay({"output": text, "tool_format": name, "tools": TOOLS})["tool_calls"]:
            assert isinstance(json.loads(call["arguments"]), dict), text
            found += 1
    assert found > 100
