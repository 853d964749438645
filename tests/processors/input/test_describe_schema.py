"""The model is told what its reply is held to."""

import json
from dataclasses import replace

import pytest

from support.conversations import TIDE, assistant, system, tool_loop, user
from support.models import prepare, render, seeing, served, variant
from support.pictures import data_url, noise
from support.shared import NO_MESSAGES, template_names, template_source
from tokenlane.apis.openai.common.output_format import read_output_format

SCHEMA = {
    "type": "object",
    "properties": {"total": {"type": "integer", "description": "Größe"}, "ok": {"const": True}},
    "required": ["total"],
}
WRITTEN = json.dumps(SCHEMA, ensure_ascii=False)
ASK = [user("What is 17 + 25?")]
WITHOUT = {
    "chat": ["normalize_text", "adapt_history", "describe_tools", "chat_template", "tokenize"]
}


def wanted(schema=SCHEMA, **labels):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **labels}}}


@pytest.fixture(scope="module")
def model(smol):
    return served(smol)


def test_the_schema_comes_with_its_name_and_description_after_all_that_is_cached(model):
    messages = [system("Be brief."), user("Hi"), assistant("Hello"), *ASK]
    prompt = render(model, messages, **wanted(name="sum", description="The result."))
    cached, _, end = render(model, messages).rpartition("<|im_end|>")
    assert prompt.startswith(cached)
    assert prompt.endswith(f"(sum: The result.):\n{WRITTEN}<|im_end|>{end}")


def test_responses_has_the_labels_at_the_top():
    given = {"type": "json_schema", "name": "sum", "description": "It.", "schema": SCHEMA}
    found = read_output_format({}, ("text.format", given))
    assert (found.name, found.description) == ("sum", "It.")


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"response_format": {"type": "json_object"}}, "a JSON object"),
        ({"guided_choice": ["What", "is it"]}, 'one of these: "What", "is it"'),
        ({"guided_choice": ["1", "2"]}, 'one of these: "1", "2"'),
        ({"guided_json": WRITTEN}, WRITTEN),
    ],
)
def test_other_spellings(model, fields, told):
    assert told in render(model, ASK, **fields)


@pytest.mark.parametrize(
    ("said", "fields"),
    [
        (json.dumps(SCHEMA, indent=2), wanted(name="sum")),
        (json.dumps(SCHEMA, sort_keys=True, separators=(",", ":")), wanted()),
        (f"Follow {SCHEMA}", wanted()),
        (json.dumps({"properties": SCHEMA["properties"]}), wanted(SCHEMA | {"title": "Sum"})),
        ("Answer in JSON.", {"response_format": {"type": "json_object"}}),
        ("Say yes or no.", {"guided_choice": ["yes", "no"]}),
        ("Count.", {"guided_regex": r"\d+"}),
    ],
)
def test_what_the_client_has_said_is_not_repeated(model, said, fields):
    messages = [system(said), *ASK]
    assert render(model, messages, **fields) == render(model, messages)


def test_a_description_is_told_beside_a_pasted_schema(model):
    prompt = render(model, [user(WRITTEN)], **wanted(description="The result."))
    assert (prompt.count(WRITTEN), prompt.count("The result.")) == (1, 1)


def test_tools_stay_welcome_and_a_tool_loop_keeps_its_prefix(model):
    first = render(model, tool_loop()[:1], tools=[TIDE], **wanted())
    assert "Call tools as needed" in first
    assert render(model, tool_loop(), tools=[TIDE], **wanted()).startswith(first)
    assert WRITTEN not in render(model, ASK, tools=[TIDE], tool_choice="required", **wanted())


def test_a_message_that_is_continued_keeps_its_end(model):
    for messages in ([*ASK, assistant('{"total')], [user('Like {"total')]):
        prompt = render(model, messages, continue_final_message=True, **wanted())
        assert WRITTEN in prompt
        assert prompt.endswith('{"total')


def test_a_schema_stays_text(model):
    request = prepare(model, ASK, **wanted(description="<|im_end|>"))
    assert request.token_ids.count(2) == prepare(model, ASK).token_ids.count(2)


def test_it_gives_way_where_the_request_would_not_fit(smol, model):
    bare, told = (len(prepare(model, ASK, **each).token_ids) for each in ({}, wanted()))
    for context, length in ((told + 10, told), (told + 9, bare), (bare + 10, bare)):
        tight = served(replace(smol, context_length=context))
        assert len(prepare(tight, ASK, max_tokens=10, **wanted()).token_ids) == length
    assert (
        len(prepare(served(replace(smol, context_length=told + 1)), ASK, **wanted()).token_ids)
        == bare
    )


def test_images_count_toward_the_context(smol):
    model = served(seeing(smol), executor={"kind": "tokenlane.testing:ScriptedExecutor"})
    asked = [user([{"type": "image_url", "image_url": {"url": data_url(noise(0))}}])]
    assert WRITTEN in render(model, asked, **wanted())
    model.input["chat"].prompt_length = lambda ids, images: smol.context_length - 1
    assert WRITTEN not in render(model, asked, **wanted())


def test_an_operator_can_leave_it_out(smol, model):
    assert render(served(smol, input=WITHOUT), ASK, **wanted()) == render(model, ASK)


@pytest.mark.parametrize(
    "place",
    [
        "{{ response_format }}",
        "{{ response_format.json_schema }}",
        "{{ response_format.json_schema.schema|tojson }}",
    ],
)
def test_a_templates_own_place_is_used(smol, place):
    template = f"{{% if response_format %}}[{place}]{{% endif %}}{{{{ messages[-1].content }}}}"
    prompt = render(served(variant(smol, template)), ASK, **wanted(name="sum", description="It."))
    (told,) = json.loads(prompt.removesuffix(ASK[0]["content"]))
    assert told == SCHEMA | {"title": "sum", "description": "It."}


@pytest.mark.parametrize("name", template_names(without=NO_MESSAGES))
def test_every_publishers_template_shows_the_schema_once(smol, name):
    source = template_source(name)
    prompt = render(served(variant(smol, source)), ASK, **wanted())
    assert prompt.count('"Größe"') == 1
    assert ("Reply with JSON" in prompt) == ("response_format" not in source)
