"""Raw model output, through the reasoning splitter and the tool parser."""

import json
import random

import pytest

from support.conversations import tool
from support.paths import DATA
from tokenlane.commands.parse import replay
from tokenlane.pipeline import registry
from tokenlane.pipeline.events import Text, ToolCallArguments
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.detection import find_format
from tokenlane.processors.formats.framing import words
from tokenlane.processors.formats.tool_format import ToolFormat
from tokenlane.processors.output.parse_tools import Parsing

# Model-labelled.
CORPUS = DATA / "output_cases.jsonl"
CASES = [json.loads(line) for line in CORPUS.read_text().splitlines()]
FORMATS = [name for name in registry.installed(registry.FORMATS) if "think" not in name]
TYPES = {
    "text": {"type": "string"},
    "note-2": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "table": {"type": "object"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "free": {},
}
TOOLS = [tool(name, **TYPES) for name in ("f", "f_long", "a-b.c")]


def parse(output, tool_format="none", reasoning_format="none", tools=TOOLS, **fields):
    formats = {"tool_format": tool_format or "none", "reasoning_format": reasoning_format or "none"}
    return replay({"output": output, "tools": tools or [], **formats, **fields})


def strictly(value):
    return json.dumps(value, sort_keys=True)


def calls_of(result):
    return [
        (call["name"], strictly(json.loads(call["arguments"]))) for call in result["tool_calls"]
    ]


def cut(text, rng):
    places = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, 30)))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_corpus_whole_and_cut_everywhere(case):
    text, expected = case["output"], case["expect"]
    whole = parse(**case)
    assert whole["finish_reason"] == expected["finish_reason"]
    if expected["tool_calls"] is not None:
        for key in ("reasoning", "content"):
            assert (whole[key] or "").strip() == (expected[key] or "")
        assert calls_of(whole) == [
            (c["name"], strictly(c["arguments"])) for c in expected["tool_calls"]
        ]
    for chunks in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert parse(**case | {"output": chunks}) == whole


PIECES = [
    *"ab 1\n\t\\\"'{}[](),:=<>`帆😀\x00\u2028",
    *("null", "True", "1.50", "\n\n", "\\n", "\\u0041", "<think>", "</think>", "{id}", "{index}"),
    *("</tool_call>", "<tool_call>", "[TOOL_CALLS]", "<|end|>", "</invoke>", "```", "functools["),
]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(0, 8)))


def random_value(rng, depth=0):
    kinds = [
        lambda: random_text(rng),
        lambda: rng.randint(-9, 9),
        lambda: rng.choice([None, True, 1e-7]),
    ]
    if depth < 2:
        kinds.append(lambda: [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))])
        kinds.append(
            lambda: {key: random_value(rng, depth + 1) for key in rng.sample(["k", "1", "a b"], 2)}
        )
    return rng.choice(kinds)()


def random_call(rng):
    values = {
        "text": random_text(rng),
        "note-2": random_text(rng),
        "count": rng.randint(-(10**20), 10**20),
        "ratio": rng.choice([0.0, -2.5, 1e22, 3.0]),
        "flag": rng.random() < 0.5,
        "items": [random_value(rng) for _ in range(rng.randint(0, 3))],
        "table": {"key": random_value(rng)},
        "maybe": rng.choice([None, "nul", "true", "7", "Nonesuch"]),
    }
    arguments = {key: values[key] for key in rng.sample(sorted(values), rng.randint(0, 5))}
    return ToolCall(id="a1B2c3D4e", name=rng.choice(["f", "f_long", "a-b.c"]), arguments=arguments)


@pytest.mark.parametrize("name", FORMATS)
def test_random_calls_are_read_back_exactly(name):
    rng = random.Random(name)
    for _ in range(150):
        layout = rng.choice(find_format(name, ToolFormat).layouts)
        calls = [random_call(rng) for _ in range(rng.randint(1, 3) if name != "harmony" else 1)]
        said = rng.choice(["", "One moment."]) if name != "harmony" else ""
        text = (said and said + layout.lead) + str(layout.write(calls))
        result = parse(cut(text, rng), name, "think")
        assert calls_of(result) == [(call.name, strictly(call.arguments)) for call in calls], text
        assert (result["content"], result["finish_reason"]) == (said or None, "tool_calls")


@pytest.mark.parametrize("name", FORMATS)
def test_arbitrary_text_never_raises_and_cuts_never_matter(name):
    rng, tool_format = random.Random(name), find_format(name, ToolFormat)
    markers = [word for framing in tool_format.framings() for word in words(framing)]
    for _ in range(300):
        valid = str(rng.choice(tool_format.layouts).write([random_call(rng), random_call(rng)]))
        noise = [rng.choice(rng.choice([PIECES, markers or PIECES])) for _ in range(9)]
        text = "".join(p if rng.random() < 0.8 else rng.choice(noise) for p in cut(valid, rng))
        text = (rng.choice(["", "<think>", noise[0]]) + text)[
            : rng.choice([None, rng.randint(0, 300)])
        ]
        finish, reasoning = rng.choice(["stop", "length"]), rng.choice(["none", "think"])
        whole = parse(text, name, reasoning, finish=finish)
        assert parse(cut(text, rng), name, reasoning, finish=finish) == whole, text
        if not whole["tool_calls"] and reasoning == "none" and name != "harmony":
            content = whole["content"] or ""
            if content != text:  # Only the start of a call that the limit has cut may go.
                assert finish == "length" and text.startswith(content)
                openers = tuple(layout.first_word for layout in tool_format.layouts)
                assert text[len(content) :].lstrip().startswith(openers)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_cut_by_the_limit_leaves_no_markup(name):
    call = ToolCall(id="a1B2c3D4e", name="f_long", arguments={"count": 3})
    for layout in find_format(name, ToolFormat).layouts:
        text = str(layout.write([call] * (1 + layout.parallel)))
        # Until then it may be an answer.
        sure = text.index("3") if layout.bare else len(layout.first_word)
        for end in range(text.index(layout.first_word) + sure, len(text)):
            result = parse(text[:end], name, finish="length")
            assert result["content"] is None, text[:end]
            assert {found["name"] for found in result["tool_calls"]} <= {"f_long"}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("key", ["text", "maybe", "items"])
def test_long_strings_stream(name, key):
    tool_format, long = find_format(name, ToolFormat), "words " * 50 + "END"
    call = ToolCall(id="", name="f", arguments={key: [long] if key == "items" else long})
    before_the_end = str(tool_format.layouts[0].write([call])).partition("END")[0]
    events = Parsing(tool_format, TOOLS).feed(Text(before_the_end))
    assert "".join(e.text for e in events if isinstance(e, ToolCallArguments)).count("words") == 50


CALL = '<tool_call>\n{"name": "f", "arguments": {"count": 1}}\n</tool_call>'
CALLED = [("f", '{"count": 1}')]


@pytest.mark.parametrize(
    ("output", "reasoning", "content", "calls"),
    [
        (f"<think>Try {CALL}</think>No.", f"Try {CALL}", "No.", []),
        (f"<think>{CALL} or not?</think>{CALL}", f"{CALL} or not?", None, CALLED),
        (f"<think>Try {CALL}\n</think>\n", "Try", None, CALLED),
        ("<think>a</think>b<think>c</think>", "a", "b<think>c</think>", []),
        ("<think>never closed", "never closed", None, []),
        ("<think>a</think>\n\n    indented", "a", "    indented", []),
        (CALL.replace('"f"', '"g"'), None, CALL.replace('"f"', '"g"'), []),
        (CALL.removesuffix("</tool_call>"), None, None, CALLED),
        (f"Before.\n\n{CALL} After.", None, "Before.\nAfter.", CALLED),
    ],
)
def test_disputed_cases(output, reasoning, content, calls):
    result = parse(output, "hermes", "think")
    assert (result["reasoning"], result["content"], calls_of(result)) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"text":  "a\\u00e9\\/"}', '{"text":  "a\\u00e9\\/"}'),
        ("{'text': 'it's', 'flag': True,}", '{"text": "it\'s", "flag": true}'),
        ('{"text": "a\nb\\d"}', '{"text": "a\\nb\\\\d"}'),
        ('"{\\"count\\": 1}"', '{"count": 1}'),
        ("null", "{}"),
        ('{"count": 1 "text"', '{"count": 1, "incomplete_arguments": "\\"text\\"}"}'),
    ],
)
def test_json_is_passed_on_and_plain_slips_are_mended(written, arguments):
    result = parse(f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>', "hermes")
    assert result["tool_calls"] == [{"name": "f", "arguments": arguments}]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("count", "many", "many"),
        ("count", "3 or 4", "3 or 4"),
        ("ratio", "NaN", "NaN"),
        ("maybe", "null", None),
        ("free", "[1]", [1]),
        ("free", "[link](x)", "[link](x)"),
        ("undeclared", "12", 12),
        ("table", "{'a': (1, None)}", {"a": [1, None]}),
    ],
)
def test_bare_values_are_typed_by_the_schema(key, written, value):
    text = f"<tool_call>f<arg_key>{key}</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert calls_of(parse(text, "glm")) == [("f", strictly({key: value}))]


def test_qwen3_coder_may_omit_closing_tags():
    text = "<tool_call>\n<function=f>\n<parameter=text>\na\n"
    text += "<parameter=count>\n2\n</function>\n</tool_call>"
    assert calls_of(parse(text, "qwen3_coder")) == [("f", strictly({"text": "a", "count": 2}))]


@pytest.mark.parametrize(
    "text",
    ["Write [f(count=1)] to call it.", "Like so:\n```python\n[f(count=1)]\n```", "[f](link)"],
)
def test_a_quoted_call_without_a_marker_is_text(text):
    assert parse(text, "pythonic")["content"] == text


def test_harmony_keeps_what_is_no_client_call():
    text = (
        "<|channel|>analysis to=python code<|message|>1+1<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Soon.<|end|><|start|>assistant<|channel|>final<|message|>2"
    )
    result = parse(text, "harmony")
    assert (result["reasoning"], result["content"], result["tool_calls"]) == ("1+1", "Soon.\n2", [])
    assert parse("No header at all.", "harmony")["content"] == "No header at all."
