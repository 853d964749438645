"""Conversations as clients send them, through our own templates and publishers'."""

import json
import re
from functools import cache
from itertools import product

import pytest

from support.conversations import RICH, TIDE, assistant, call, result, system, tool, tool_loop, user
from support.models import THINKING_TEMPLATE, prepare, render, served, variant
from support.shared import NO_MESSAGES, template_names, template_source
from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.processors.formats.detection import reasoning_format_of
from tokenlane.processors.history.schemas import fit_tools
from tokenlane.processors.templates.profile import Profile

NEMO = "mistralai-Mistral-Nemo-Instruct-2407"

FORMATS = {
    "own-json": ("hermes", "think"),
    "own-tags": ("qwen3_coder", "think"),
    "own-sections": ("kimi_k2", "think"),
    "own-short-ids": ("mistral", None),
    "own-channels": ("harmony", "harmony"),
    "own-alternating": ("hermes", None),
    "GLM-4.7-Flash": ("glm", "think"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None),
    "Qwen3-Coder": ("qwen3_coder", None),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", "think"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "think"),
    "deepseek-ai-DeepSeek-V4": ("deepseek_dsml", "think"),
    "deepseekv3": ("deepseek_v3", "think"),
    "gemma3": ("hermes", None),
    "glm4moe": ("glm", "think"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "gptoss": ("harmony", "harmony"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "think"),
    "lfm2_2_5": ("lfm2", "think"),
    "llama3_1": ("llama3_json", None),
    "llama3_2": ("llama3_json", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral_think"),
    NEMO: ("mistral", None),
    "moonshotai-Kimi-K2": ("kimi_k2", None),
    "nemotron_3_nano": ("qwen3_coder", "think"),
    "qwen2_5": ("hermes", None),
    "qwen3": ("hermes", "think"),
    "qwen3_6": ("qwen3_coder", "think"),
}
lenient_and_strict = pytest.mark.parametrize(
    ("lenient", "strict"), [("own-json", "own-tags"), ("qwen3", "qwen3_6")]
)


every_template = pytest.mark.parametrize("name", template_names(without=NO_MESSAGES))


@pytest.fixture(scope="module")
def load(smol):
    return cache(lambda name: served(variant(smol, template_source(name))))


@pytest.mark.parametrize("name", FORMATS)
def test_formats_are_detected(load, name):
    assert (load(name).info.tool_format, load(name).info.reasoning_format) == FORMATS[name]


def rounds():
    calls = [
        call(arguments=json.dumps({"harbor": f"mark-harbor{i}"}), id=f"call_{i}") for i in (0, 1)
    ]
    results = [result(f"mark-result{i}", f"call_{i}") for i in (0, 1)]
    loop = [user("mark-question"), assistant(None, tool_calls=calls), *results]
    developer = {"role": "developer", "content": "mark-developer"}
    yield [system("mark-system"), *loop]
    yield [developer, system("mark-system"), *loop, assistant("mark-answer"), user("mark-more")]
    yield [*loop, user("mark-interruption")]
    yield [*loop[:2], system("mark-between"), results[0], developer, results[1]]
    yield [*loop, assistant("mark-second", tool_calls=calls[:1]), results[0]]
    yield [system("mark-alone")]
    yield [user("mark-question"), assistant("mark-preamble", tool_calls=calls[:1]), results[0]]
    yield [user("mark-a"), user("mark-b"), assistant("mark-c"), assistant("mark-d"), user("mark-e")]
    yield [
        system("mark-system"),
        assistant("mark-greeting"),
        user("mark-a"),
        developer,
        user("mark-b"),
    ]
    yield [
        user("mark-a"),
        assistant(None),
        user("mark-b"),
        assistant("mark-c"),
        system("mark-late"),
    ]
    yield [user("mark-a"), assistant("mark-b"), results[0]]


@every_template
def test_nothing_vanishes(load, name):
    for tools, messages in product([[TIDE, {"function": {"name": "mark_bare"}}], []], rounds()):
        prompt = render(load(name), messages, tools=tools)
        for mark in re.findall(r"mark[-_]\w+", json.dumps([messages, tools])):
            assert mark in prompt, messages


@every_template
def test_spellings_of_one_conversation_give_one_prompt(load, name):
    def same(*conversations):
        return len({render(load(name), each, tools=[TIDE]) for each in conversations}) == 1

    assert same(*(tool_loop(arguments) for arguments in ("{}", "", "null", {})))
    assert same(tool_loop('{"harbor": "Osk"}'), tool_loop({"harbor": "Osk"}))
    missing = tool_loop()
    del missing[1]["content"]
    assert same(tool_loop(content=None), tool_loop(content=""), tool_loop(content=[]), missing)
    assert same(*([user("a"), assistant("b", **x), user("c")] for x in ({}, {"tool_calls": []})))
    parts = [{"type": "text", "text": "low"}, {"type": "text", "text": "tide"}]
    assert same(*([user(x), tool_loop()[1], result(x)] for x in (parts, "low\ntide")))
    assert same(tool_loop(reasoning="Hmm."), tool_loop(reasoning_content="Hmm."))


@pytest.mark.parametrize(
    "name",
    [
        *("own-json", "own-tags", "own-sections", "own-short-ids", "own-alternating"),
        *("qwen2_5", "qwen3_6", "llama3_1", NEMO, "GLM-4.7-Flash", "gemma"),
    ],
)
def test_an_unknown_developer_role_is_the_system(load, name):
    prompts = {
        render(load(name), [{"role": r, "content": "a"}, user("b")])
        for r in ("system", "developer")
    }
    assert len(prompts) == 1


@lenient_and_strict
def test_a_late_system_message_stays_in_place(load, lenient, strict):
    messages = [system("one"), user("a"), assistant("b"), system("two"), user("c")]
    assert "b<|im_end|>\n<|im_start|>system\ntwo" in render(load(lenient), messages)
    assert "b<|im_end|>\n<|im_start|>user\ntwo" in render(load(strict), messages)


@every_template
@pytest.mark.parametrize("arguments", ['{"harbor": "Marl', '["Marl"]', "Marl"])
def test_past_arguments_that_are_no_object_still_render(load, name, arguments):
    assert "Marl" in render(load(name), [*tool_loop(arguments), user("Again.")], tools=[TIDE])


@every_template
def test_a_late_system_message_leaves_the_start_of_the_prompt_alone(load, name):
    early = [system("mark-one"), user("mark-a"), assistant("mark-b")]
    prompt = render(load(name), [*early, system("mark-two"), user("mark-c")])
    assert prompt.index("mark-b") < prompt.index("mark-two") < prompt.index("mark-c")


@every_template
def test_a_conversation_needs_no_user(load, name):
    for start in ([system("mark-system")], []):
        prompt = render(load(name), [*start, *tool_loop()[1:]], tools=[TIDE])
        assert "Osk" in prompt and "low tide" in prompt


@every_template
def test_a_past_call_beside_text_stays(load, name):
    prompt = render(load(name), tool_loop(content="mark-text"), tools=[TIDE])
    assert "Osk" in prompt and "mark-text" in prompt


@every_template
def test_a_mention_of_a_reasoning_marker_cuts_nothing(load, name):
    reasoning = reasoning_format_of(load(name).info)
    opener, closer = (reasoning.open, reasoning.close) if reasoning else ("<think>", "</think>")
    for mention in (
        " at {1} as a rule.",
        ": `{0}`, `{1}`.",
        " **{1}**",
        "是{1}，然后",
        "\n```\n{1}\n```",
    ):
        said = "mark-a" + mention.format(opener, closer)
        for extra in ({}, {"reasoning": "Hm."}):
            assert said in render(load(name), [user("a"), assistant(said, **extra), user("b")])


@pytest.mark.parametrize("opener", ["<think>", ""])
def test_reasoning_in_a_past_answer_is_still_the_templates_to_drop(smol, opener):
    model = served(variant(smol, THINKING_TEMPLATE, added=["<think>", "</think>"]))
    said = f"{opener}mark-thought\n</think>\n\nIt ends at </think> here."
    prompt = render(model, [user("a"), assistant(said), user("b")])
    assert "mark-thought" not in prompt and "It ends at </think> here." in prompt


BOAT = {"type": "object", "properties": {"draught": {"type": "number"}}}
QUAY = {"type": "object", "properties": {"quaylen": {"type": "number"}}}
BOAT_REFERENCE = {"$ref": "#/$defs/Boat"}


@every_template
def test_references_and_unions_hide_no_parameter(load, name):
    def shown(**parameters):
        parameters = {"type": "object", **parameters, "$defs": {"Boat": BOAT}}
        function = {"name": "book", "description": "Books.", "parameters": parameters}
        return render(load(name), [user("a")], tools=[{"type": "function", "function": function}])

    assert {"draught", "quaylen"} <= set(re.findall(r"\w+", shown(oneOf=[BOAT_REFERENCE, QUAY])))
    assert "draught" in shown(allOf=[BOAT_REFERENCE])
    if "draught" in shown(properties={"boat": BOAT}):
        for boat in (BOAT_REFERENCE, {"anyOf": [BOAT_REFERENCE, {"type": "null"}]}):
            assert "draught" in shown(properties={"boat": boat})
        boats = {"type": "array", "items": BOAT}
        for other in (QUAY, {"type": "string", "enum": ["quaylen"]}):
            for union, first in product(("anyOf", "oneOf"), (BOAT, boats)):
                if "draught" in shown(properties={"boat": first}):
                    prompt = shown(properties={"boat": {union: [first, other]}})
                    assert "draught" in prompt and "quaylen" in prompt
    assert "kin" in shown(properties={"kin": {"$ref": "#"}})


def test_references_that_fan_out_are_written_out_only_so_far():
    def level(n):
        return {"type": "object", "properties": {x: {"$ref": f"#/$defs/{n + 1}"} for x in "abcde"}}

    parameters = level(0) | {"$defs": {str(n): level(n) for n in range(1, 200)}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    fitted = json.dumps(fit_tools(tools, Profile(follows_references=False)))
    assert "$ref" not in fitted and len(fitted) < 5 * len(json.dumps(tools))


def test_the_grammar_keeps_the_schema_that_the_prompt_flattens(smol):
    walking = (
        "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties }}"
    )
    model = served(
        variant(smol, walking + "{% endfor %}" + THINKING_TEMPLATE.partition("{% endif %}")[2])
    )
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"oneOf": [BOAT, QUAY]}}}]
    request = prepare(model, [user("a")], tools=tools)
    assert "quaylen" in str(request.prompt) and request.output.tools == tools


LEVELS = """{% set level = reasoning_effort|default('no_think') %}
{% if level not in ['no_think', 'low', 'high'] %}{{ raise_exception('no such level') }}{% endif %}
{{ messages[0].content }} {{ level }}"""
ONLY_MAX = "{{ messages[0].content }} {{ 'most' if reasoning_effort == 'max' else 'usual' }}"
MODES = (
    "{{ messages[0].content }} {{ {'enabled': 'on', 'disabled': 'off'}[thinking_mode] or 'auto' }}"
)


@pytest.mark.parametrize(
    ("template", "levels"),
    [
        (LEVELS, "no_think no_think low low high high high high"),
        (ONLY_MAX, "usual usual usual usual usual usual most usual"),
        (MODES, "auto off on on on on on on"),
    ],
)
def test_an_effort_becomes_the_nearest_level_of_the_template(smol, template, levels):
    model = served(variant(smol, template))
    efforts = (None, "none", "minimal", "low", "medium", "high", "xhigh")
    asked = [{"reasoning_effort": effort} if effort else {} for effort in efforts]
    asked.append({"chat_template_kwargs": {"enable_thinking": True}})
    assert [render(model, [user("a")], **x).split()[-1] for x in asked] == levels.split()


@every_template
def test_every_effort_renders(load, name):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh"):
        assert "mark-a" in render(load(name), [user("mark-a")], reasoning_effort=effort)


def test_a_template_that_shows_no_message_stops_the_start(smol):
    with pytest.raises(ConfigError, match="shows no message"):
        served(variant(smol, "{% for m in turns or [] %}{{ m.content }}{% endfor %}"))


@pytest.mark.parametrize(
    "name",
    [
        "own-json",
        "own-channels",
        "qwen3",
        "GLM-4.7-Flash",
        "gptoss",
        "lfm2_2_5",
        "google-gemma-4-31B-it",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_past_reasoning_reaches_the_template(load, name):
    assert "Hmm, tides." in render(load(name), tool_loop(content="Wait.", reasoning="Hmm, tides."))


@pytest.mark.parametrize("name", ["own-short-ids", NEMO])
def test_mistral_ids(load, name):
    call_id, result_id = re.findall(r'id": "(\w+)"', render(load(name), tool_loop()))
    assert call_id == result_id
    assert re.fullmatch("[A-Za-z0-9]{9}", call_id)


@pytest.mark.parametrize("name", ["own-sections", "moonshotai-Kimi-K2"])
def test_kimi_ids(load, name):
    prompt = render(load(name), tool_loop() + tool_loop())
    assert re.findall(r"functions\.\w+:\d", prompt) == ["functions.lookup_tide:0"] * 4


@pytest.mark.parametrize(
    ("name", "on"),
    [
        ("own-json", "optional"),
        ("own-tags", "open"),
        ("own-sections", "open"),
        ("qwen3", "optional"),
        ("qwen3_6", "open"),
        ("GLM-4.7-Flash", "open"),
        ("deepseek-ai-DeepSeek-V3.1", "open"),
        ("google-gemma-4-31B-it", "optional"),
        ("HuggingFaceTB-SmolLM3-3B", "optional"),
    ],
)
def test_every_switch_reaches_the_template(load, name, on):
    def state(**fields):
        return prepare(load(name), [user("a")], **fields).reasoning

    assert (state(reasoning_effort="high"), state(reasoning_effort="none")) == (on, "closed")
    for key in ("enable_thinking", "thinking"):
        assert state(chat_template_kwargs={key: True}, reasoning_effort="none") == on
        assert state(chat_template_kwargs={key: False}) == "closed"


@pytest.mark.parametrize("name", ["own-channels", "gptoss"])
def test_harmony_effort(load, name):
    for effort, level in (("high", "high"), ("none", "low"), ("xhigh", "high")):
        assert f"Reasoning: {level}" in render(load(name), [user("a")], reasoning_effort=effort)


def test_tools_are_described_and_calls_written_in_for_a_plain_template(smol):
    prompt = render(served(smol), [system("Be brief."), *tool_loop()], tools=[TIDE])
    assert prompt.startswith("<|im_start|>system\nBe brief.\n\nYou can call")
    assert json.dumps(TIDE) in prompt
    assert (
        'assistant\n<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "Osk"}}' in prompt
    )


def test_a_named_format_also_governs_the_prompt(smol):
    model = served(smol, output=["detokenize", {"parse_tools": {"format": "glm"}}])
    assert render(model, tool_loop(), tools=[TIDE]).count("<arg_key>") == 2


def test_tools_are_refused_without_describe_tools(smol):
    model = served(smol, input={"chat": ["adapt_history", "chat_template", "tokenize"]})
    with pytest.raises(RequestError, match="describe_tools"):
        render(model, [user("a")], tools=[TIDE])


def test_a_named_list_uses_its_tool_template_for_tools(smol):
    model = served(
        variant(smol, {"default": "D{{ messages[0].content }}", "tool_use": THINKING_TEMPLATE})
    )
    assert render(model, [user("a")]) == "Da"
    assert "lookup_tide" in render(model, [user("a")], tools=[TIDE])


def test_a_template_that_cannot_render_stops_the_start(smol):
    with pytest.raises(ConfigError, match="line 2: there is no filter `shout`"):
        served(variant(smol, "\n{{ messages[0].content|shout }}"))


@pytest.mark.parametrize("name", ["own-json", "qwen3"])
def test_results_are_put_in_the_order_of_their_calls(load, name):
    turn = assistant(None, tool_calls=[call(id="a"), call(id="b")])
    prompt = render(load(name), [user("Hi"), turn, result("for b", "b"), result("for a", "a")])
    assert prompt.index("for a") < prompt.index("for b")


@every_template
def test_ordinary_schemas_render(load, name):
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    assert "mark_odd" in render(
        load(name), [user("a")], tools=[RICH, tool("mark_odd", level=level)]
    )
