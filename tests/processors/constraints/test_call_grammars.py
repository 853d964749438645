"""Each format's grammar against its own parser."""

import json
import random

import jsonschema
import pytest

from support.conversations import TIDE, tool
from support.models import THINKING_TEMPLATE, constrained, served, variant
from support.walks import Walker, accepts_deferred
from tokenlane.apis.openai.responses.items import read_items
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.request import read_body
from tokenlane.apis.openai.store.chains import extend
from tokenlane.commands.parse import replay
from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.formats.detection import find_format
from tokenlane.processors.formats.tool_format import ToolFormat

FORMATS = [name for name in registry.installed(registry.FORMATS) if "think" not in name]
KINDS = tool(
    "kinds-2",
    count={"type": "integer", "minimum": 1, "maximum": 9},
    flag={"type": "boolean"},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    mode={"enum": ["it's", "7", 8]},
    code={"type": "string", "pattern": "^[A-Z]{2}$"},
    short={"type": "string", "minLength": 1, "maxLength": 3},
    hull={"$ref": "#/$defs/Hull"},
    free={},
)
HULL = {"type": "object", "properties": {"beams": {"type": "array", "items": {"type": "number"}}}}
KINDS["function"]["parameters"] |= {"$defs": {"Hull": HULL}, "required": ["mode"]}
TOOLS = [TIDE, KINDS, tool("ring")]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ESCAPES = {
    "qwen3_coder": ["\n</parameter>"],
    "minimax_m2": ["</parameter>"],
    "glm": ["</arg_value>"],
    "deepseek_dsml": ["</｜DSML｜parameter>"],
    "gemma4": ['<|"|>'],
    "harmony": ["<|end|><|start|>assistant"],
}
CALL = '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>'
JSON = {"response_format": {"type": "json_object"}}


def with_format(smol, name):
    reasoning = "harmony" if name == "harmony" else "none"
    chain = [
        "detokenize",
        {"split_reasoning": {"format": reasoning}},
        {"parse_tools": {"format": name}},
    ]
    return served(smol, output=chain)


@pytest.fixture(scope="module")
def thinker(smol):
    return served(variant(smol, THINKING_TEMPLATE))


@pytest.mark.parametrize("name", FORMATS)
def test_random_walks_are_valid_calls(smol, name):
    walker = Walker(constrained(with_format(smol, name), tools=TOOLS, tool_choice="required"))
    called = set()
    for text in walker.walks(random.Random(name), 40, escapes=ESCAPES.get(name)):
        result = replay({"output": text, "tool_format": name, "tools": TOOLS})
        assert (result["content"], result["finish_reason"]) == (None, "tool_calls"), text
        for call in result["tool_calls"]:
            jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
            called.add(call["name"])
    assert called == SCHEMAS.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_under_auto_text_is_free_until_a_call_opens(smol, name):
    model, layout = with_format(smol, name), find_format(name, ToolFormat).layouts[0]
    walker = Walker(constrained(model, tools=TOOLS))

    def written(*arguments, tool_name="lookup_tide"):
        return str(
            layout.write([ToolCall(id="a1B2c3D4e", name=tool_name, arguments=a) for a in arguments])
        )

    good, said = {"harbor": 'Osk "<b>"\n', "days": 3}, "Any [text] {at} <all>."
    assert walker.accepts(f"<|channel|>final<|message|>{said}" if name == "harmony" else said)
    assert walker.accepts(written(good))
    assert not walker.accepts(written({"days": 3}))
    assert not walker.accepts(written(good | {"days": "three"}))
    assert walker.accepts(written(good, tool_name="unknown")) == layout.bare
    if name != "harmony":
        assert walker.accepts(said + layout.lead + written(good, good))
        single = Walker(constrained(model, tools=TOOLS, parallel_tool_calls=False))
        assert single.accepts(written(good)) and not single.accepts(written(good, good))


AWKWARD = ["n", "name", "lookup", "lookup_tide_2", "é.b-c"]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_grammar_that_gains_tools_as_they_are_called_allows_the_same(smol, name, choice):
    tools = [TIDE, *(tool(each, days={"type": "integer"}) for each in AWKWARD), tool("unused")]
    request = constrained(with_format(smol, name), tools=tools, tool_choice=choice)
    whole, layout = Walker(request), find_format(name, ToolFormat).layouts[0]
    good = [(each, {"days": 3}) for each in AWKWARD] + [("lookup_tide", {"harbor": "Osk"})]
    bad = [("lookup", {"days": "three"}), ("lookup_tide", {}), ("look", {})]
    verdicts = []
    for calls in [*([call] for call in good + bad), good[1:3], [good[0], bad[0]]]:
        text = str(layout.write([ToolCall(id="a1B2c3D4e", name=n, arguments=a) for n, a in calls]))
        accepted, compiled = accepts_deferred(request, text)
        assert accepted == whole.accepts(text), text
        assert "unused" not in compiled
        verdicts.append(accepted)
    assert verdicts[:8] == [True] * 6 + [False] * 2


def test_naming_tools_in_plain_text_compiles_none(thinker):
    request = constrained(thinker, tools=TOOLS)
    accepted, compiled = accepts_deferred(request, "<think>ring?</think>I have lookup_tide, ring.")
    assert accepted and not compiled


def test_tool_choice_narrows_the_grammar(thinker):
    def accepts(text, choice):
        return Walker(constrained(thinker, tools=TOOLS, tool_choice=choice)).accepts(text)

    def named(name):
        return {"type": "function", "function": {"name": name}}

    def allowed(mode, name):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name)]}}

    assert accepts(f"<think>Hmm.</think>\n\n{CALL}", named("ring"))
    assert not accepts(CALL, named("lookup_tide"))
    assert not accepts("Prose.", "required")
    assert accepts("Prose.", allowed("auto", "lookup_tide"))
    assert not accepts(CALL, allowed("auto", "lookup_tide"))
    assert accepts(CALL, allowed("required", "ring")) and not accepts(
        "Prose.", allowed("required", "ring")
    )
    assert constrained(thinker, tools=TOOLS, tool_choice="none").constraint is None


def test_tools_with_a_schema_allow_either(thinker):
    walker = Walker(constrained(thinker, tools=TOOLS, **JSON))
    assert walker.accepts(CALL) and walker.accepts('<think>a</think>{"a": 1}')
    assert not walker.accepts("Prose.") and not walker.accepts("{}" + CALL)


@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        (
            {},
            ["{}", "<think>{ free</think>\n\n{}"],
            ["<think>a", "<think>a</think>b", "a</think>{}"],
        ),
        ({"chat_template_kwargs": {"opened": True}}, ["a {}</think>{}"], ["{}"]),
        ({"reasoning_effort": "none"}, ["{}"], ["<think>a</think>{}"]),
        ({"separate_reasoning": False}, ["<think>a</think>{}"], ["<think>a</think>b"]),
    ],
)
def test_the_constraint_begins_with_the_answer(thinker, fields, allowed, barred):
    walker = Walker(constrained(thinker, **JSON, **fields))
    assert all(map(walker.accepts, allowed))
    assert not any(map(walker.accepts, barred))


def test_only_an_answer_that_may_begin_with_whitespace_has_a_fixed_layout(thinker):
    walker = Walker(constrained(thinker, guided_regex=r"\n?a"))
    assert walker.accepts("<think>a</think>\n\n\na") and walker.accepts("\na")
    assert not walker.accepts("<think>a</think>\na")
    for fields in ({"guided_regex": "a( b)?"}, {"ebnf": 'root ::= "a" | [b-c] "d e"'}):
        assert Walker(constrained(thinker, **fields)).accepts("<think>a</think>a")


def test_a_call_inside_reasoning_is_held_to_the_grammar(thinker):
    walker = Walker(constrained(thinker, tools=TOOLS))
    assert walker.accepts(f"<think>So {CALL}")
    assert walker.accepts("<think>No <tool_call> is needed.</think>Eleven.")
    assert not walker.accepts(f"<think>So {CALL}".replace("ring", "rung"))


def test_harmony_binds_the_final_channel(smol):
    walker = Walker(constrained(with_format(smol, "harmony"), **JSON))
    thought = (
        "<|channel|>analysis<|message|>free<|end|><|start|>assistant<|channel|>final<|message|>"
    )
    assert walker.accepts(thought + "{}") and not walker.accepts(thought + "free")


def test_only_a_strict_tool_is_refused_over_its_schema(thinker):
    broken = tool(
        "f",
        a={"type": "integer"},
        b="string",
        c={"$ref": "http://127.0.0.1:9/"},
        d={"pattern": "("},
    )
    walker = Walker(constrained(thinker, tools=[broken]))
    call = '<tool_call>\n{"name": "f", "arguments": {"a": %s, "b": [], "c": 1}}\n</tool_call>'
    assert walker.accepts(call % "1") and not walker.accepts(call % "true")
    broken["function"]["strict"] = True
    with pytest.raises(RequestError, match=r"strict tool `f`: at \$\.properties\.b"):
        constrained(thinker, tools=[broken])


def written(name, **arguments):
    call = ToolCall(id="a1B2c3D4e", name="f", arguments=arguments)
    return str(find_format(name, ToolFormat).layouts[0].write([call]))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm", "deepseek_dsml", "gemma4"])
def test_bare_strings_keep_their_formats_and_may_hold_markup(smol, name):
    strings = {"day": {"format": "date"}, "filled": {"minLength": 1}, "seen": {"pattern": r"\S"}}
    tools = [tool("f", **{key: {"type": "string", **rule} for key, rule in strings.items()})]
    walker = Walker(constrained(with_format(smol, name), tools=tools))
    good = {"day": "2026-01-31", "filled": "<p>a < b</p>", "seen": "<b>a</b>\n< b"}
    assert walker.accepts(written(name, **good))
    assert not any(walker.accepts(written(name, **good | {key: ""})) for key in good)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {"a": %s}}'),
        ("llama3_json", '{"name":"f","arguments":{"a":%s}}'),
        ("pythonic", "[ f(a=%s, b=['x', 'y'])]"),
    ],
)
def test_other_spellings_of_an_unmarked_call_are_bound_too(smol, name, spelling):
    tools = [tool("f", a={"type": "integer"}, b={"type": "array", "items": {"type": "string"}})]
    walker = Walker(constrained(with_format(smol, name), tools=tools))
    assert walker.accepts(spelling % "1") and not walker.accepts(spelling % '"x"')


PATCH = r"""
start: "*** Begin \"it\"" LF line+ "*** End" LF? // a "comment"
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "harmony"])
@pytest.mark.parametrize(
    ("syntax", "definition", "good"),
    [("lark", PATCH, '*** Begin "it"\n+say("\\")\n-\n*** End'), ("regex", r'^"\w+"\n?$', '"a"\n')],
)
def test_a_custom_tools_grammar_is_enforced(smol, name, syntax, definition, good):
    model = with_format(smol, name)
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    fields = {"input": "Hi", "tools": [{"type": "custom", "name": "f", "format": grammar}]}
    turn = ResponseJob(model, read_body(fields), fields, extend([], read_items("Hi")), sealer=None)
    model.prepare(turn.request)
    model.constrain.process(turn.request)
    walker = Walker(turn.request)
    assert walker.accepts(written(name, input=good))
    assert not walker.accepts(written(name, input=good[1:]))
