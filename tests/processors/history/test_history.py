"""Conversations as clients send them, through our own templates and publishers'."""

import json
import re
from functools import cache
from itertools import product

import pytest

from support.conversations import RICH, TIDE, assistant, call, result, system, tool, tool_loop, user
from support.models import THINKING_TEMPLATE, prepare, render, served, variant
from support.shared import NO_MESSAGES, template_names, template_source
from tokenlane.commands.parse import replay
from tokenlane.pipeline.errors import ConfigError, RequestError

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
CALLS_NOT_READ = (
    "Apertus-8B-Instruct", "ByteDance-Seed-OSS", "Cohere2MoE",
    "CohereForAI-c4ai-command-r-plus-tool_use", "IFM-K2-Horizon", "Kimi-K2-Instruct", "Kimi-K3",
    "LFM2.5-Instruct", "MiniMax-M3", "NVIDIA-Nemotron-Nano-v2", "granite_20b_fc", "hunyuan_a13b",
    "llm-jp-llm-jp-4.1-8b-thinking", "meetkai-functionary-medium-v3.1",
    "meetkai-functionary-medium-v3.2", "muse-glimmer", "openbmb-MiniCPM5-1B", "phi4_mini",
    "tencent-Hy3", "thinkingmachines-Inkling", "unsloth-Apriel-1.5", "upstage-Solar-Open-100B",
    "xlam_llama",
)  # fmt: skip


lenient_and_strict = pytest.mark.parametrize(
    ("lenient", "strict"), [("own-json", "own-tags"), ("qwen3", "qwen3_6")]
)


def every_template(*known_to_fail):
    return pytest.mark.parametrize("name", template_names(NO_MESSAGES, *known_to_fail))


@pytest.fixture(scope="module")
def load(smol):
    return cache(lambda name: served(variant(smol, template_source(name))))


@pytest.mark.parametrize("name", FORMATS)
def test_formats_are_detected(load, name):
    assert (load(name).info.tool_format, load(name).info.reasoning_format) == FORMATS[name]


@every_template(*CALLS_NOT_READ)
def test_a_rendered_call_is_read_back(load, name):
    model, arguments = load(name), {"harbor": 'Osk "Point" é', "days": 3}
    prompt = render(model, tool_loop(json.dumps(arguments)), tools=[TIDE])
    turn = prompt.partition("How is the tide?")[2].partition("low tide")[0]
    if model.info.tool_format == "harmony":
        turn = turn.partition("<|start|>assistant")[2]
    # A call with no marker starts the model's output, which the prompt may begin mid-line.
    parsed = replay({"output": turn, "tool_format": model.info.tool_format, "tools": [TIDE]})
    (found,) = parsed["tool_calls"]
    assert (found["name"], json.loads(found["arguments"])) == ("lookup_tide", arguments)
    assert "None" not in turn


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


@every_template(
    "IFM-K2-Horizon", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "hunyuan_a13b", "phi4_mini"
)
def test_nothing_vanishes(load, name):
    for tools, messages in product([[TIDE, {"function": {"name": "mark_bare"}}], []], rounds()):
        prompt = render(load(name), messages, tools=tools)
        for mark in re.findall(r"mark[-_]\w+", json.dumps([messages, tools])):
            assert mark in prompt, messages


@every_template("IFM-K2-Horizon")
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
def test_a_late_system_message_stays_in_place_only_where_it_can(load, lenient, strict):
    messages = [system("one"), user("a"), assistant("b"), system("two"), user("c")]
    assert "b<|im_end|>\n<|im_start|>system\ntwo" in render(load(lenient), messages)
    assert "system\none\n\ntwo<|im_end|>" in render(load(strict), messages)


@lenient_and_strict
def test_cut_off_arguments(load, lenient, strict):
    messages = tool_loop('{"harbor": "O')
    assert '{"harbor": "O' in render(load(lenient), messages)
    with pytest.raises(RequestError) as refusal:
        render(load(strict), [system("a"), system("b"), *messages])
    assert refusal.value.param == "messages[3].tool_calls[0].function.arguments"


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


@every_template("CohereForAI-c4ai-command-r-plus-tool_use", "GigaChat3-10B-A1.8B")
def test_ordinary_schemas_render(load, name):
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    assert "mark_odd" in render(
        load(name), [user("a")], tools=[RICH, tool("mark_odd", level=level)]
    )
