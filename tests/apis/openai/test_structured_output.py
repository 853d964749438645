"""Constraints through the real server, and the final check over a scripted executor."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from support.conversations import TIDE, tool, user
from support.models import SMOL

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
}
TAG = {"begin": "<p>", "end": "</p>", "schema": PERSON}
NATIVE = {
    "type": "tag",
    "begin": "<p>",
    "end": "</p>",
    "content": {"type": "json_schema", "json_schema": PERSON},
}
CHOICES = ['say "a"', "b\\c", "é|("]
EBNF = 'root ::= "yes" | "no"'
SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}}


def is_person(text):
    jsonschema.validate(json.loads(text), PERSON)
    return True


def is_tagged(text):
    return is_person(re.fullmatch("<p>(.*)</p>", text, re.DOTALL)[1])


def post(server, route="chat/completions", **fields):
    prompt = {"messages": [user("Write a poem.")]} if "chat" in route else {"prompt": "A poem:"}
    return server.http.post(
        f"/v1/{route}", json={**prompt, "temperature": 0, "max_tokens": 80, **fields}
    )


def answer(server, route="chat/completions", **fields):
    response = post(server, route, **fields)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
@pytest.mark.parametrize(
    ("fields", "check"),
    [
        ({"response_format": SCHEMA_FORMAT}, is_person),
        ({"response_format": {"type": "structural_tag", **TAG}}, is_tagged),
        ({"response_format": {"type": "structural_tag", "structural_tag": TAG}}, is_tagged),
        ({"response_format": {"type": "structural_tag", "format": NATIVE}}, is_tagged),
        ({"structured_outputs": {"structural_tag": json.dumps(TAG)}}, is_tagged),
        ({"structured_outputs": {"json": PERSON}}, is_person),
        (
            {"structured_outputs": {"choice": CHOICES}, "response_format": SCHEMA_FORMAT},
            CHOICES.__contains__,
        ),
        ({"structured_outputs": {"grammar": EBNF}}, ("yes", "no").__contains__),
        ({"structured_outputs": {"regex": r"\d{3}-.é"}}, re.compile(r"\d{3}-.é").fullmatch),
        ({"json_schema": json.dumps(PERSON)}, is_person),
        ({"ebnf": EBNF, "response_format": SCHEMA_FORMAT}, ("yes", "no").__contains__),
        ({"guided_choice": CHOICES, "min_tokens": 20, "ignore_eos": True}, CHOICES.__contains__),
    ],
)
def test_every_form(real, route, fields, check):
    assert check(answer(real, route, **fields))


def test_json_object_with_no_whitespace(real):
    wanted = {"json_object": True, "disable_any_whitespace": True}
    text = answer(real, messages=[user('Repeat this: {"a": 1, "b": 2}')], structured_outputs=wanted)
    assert text == json.dumps(json.loads(text), separators=(",", ":"))


@pytest.mark.parametrize("payload", [{"tags": [TAG]}, {"structures": [TAG], "triggers": ["<p"]}])
def test_a_trigger_starts_its_tag(real, payload):
    fields = {"prompt": "<p>a</p>\n<p>b</p>\n<p>c</p>\n", "max_tokens": 50}
    response = post(
        real, "completions", response_format={"type": "structural_tag", **payload}, **fields
    )
    assert is_tagged(re.search("<p>.*?</p>", response.json()["choices"][0]["text"], re.DOTALL)[0])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"grammar": " "}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"jsonschema": {}}}, "structured_outputs"),
        (
            {"structured_outputs": {"regex": "a", "json_object": True}},
            "structured_outputs.json_object",
        ),
        ({"regex": "a", "guided_json": {}}, "guided_json"),
        ({"regex": "(a"}, "regex"),
        ({"regex": "(?=a)b"}, "regex"),
        ({"ebnf": 'root ::= word{1,50}\nword ::= [a-z]+ " "?'}, "ebnf"),
        ({"ebnf": "root ::= missing"}, "ebnf"),
        ({"ebnf": "root ::= root"}, "ebnf"),
        ({"ebnf": 'root ::= "a" tail\ntail ::= "b" tail'}, "ebnf"),
        ({"guided_json": {"properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, "guided_json"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "structural_tag", "begin": "a"}}, "response_format.end"),
        (
            {"response_format": {"type": "structural_tag", "tags": [{}]}},
            "response_format.tags[0].begin",
        ),
        (
            {"response_format": {"type": "structural_tag", "format": {"type": "x"}}},
            "response_format",
        ),
        (
            {"response_format": {"type": "structural_tag", "structures": [TAG], "triggers": ["x"]}},
            "response_format",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": [TIDE], "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
    ],
)
def test_refusals_come_before_the_stream(real, fields, param):
    response = post(real, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert not re.search(r"\.cc|\.h\b|Check failed", response.text)


def test_a_required_call_on_a_model_that_knows_no_tools(real):
    city = tool("weather", city={"enum": ["Oslo", "Lima"]})
    named = {"type": "function", "function": {"name": "weather"}}
    reply = real.client.chat.completions.create(
        model=SMOL,
        messages=[user("Write a poem.")],
        tools=[TIDE, city],
        tool_choice=named,
        temperature=0,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.choices[0].finish_reason) == ("weather", "tool_calls")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")


def test_a_special_token_cannot_enter_a_string(real):
    text = answer(
        real, guided_json=PERSON, logit_bias={"1": 100, "2": 100}, skip_special_tokens=False
    )
    assert is_person(text) and "<|" not in text


def test_a_runaway_pattern_is_stopped_while_others_are_served(real):
    patterns = [rf"^(\w+\s?){{1,{most}}}$" for most in range(50, 65)]  # A fast core can do one.
    runaway = {"anyOf": [{"type": "string", "pattern": pattern} for pattern in patterns]}
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(post, real, guided_json=runaway)
        lenient = pool.submit(post, real, tools=[tool("f", a=runaway)], max_tokens=2)
        time.sleep(0.5)
        assert answer(real, guided_choice=["quick"]) == "quick"
        assert not refused.done()
        assert "too complex" in refused.result().json()["error"]["message"]
        assert lenient.result().status_code == 200


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ("[1, 1]", {"guided_json": {"uniqueItems": True}}),
        ('{"name": "a b", "ok": true}', {"guided_json": PERSON, "stop": " b"}),
        ("yes", {"ebnf": EBNF, "stop": "s"}),
        ('So <p>{"name": 1}</p>', {"structural_tag": {"tags": [TAG]}}),
        ("No call.", {"tools": [TIDE], "tool_choice": "required"}),
        (
            '<tool_call>{"name": "lookup_tide"}</tool_call>',
            {"tools": [{"type": "function", "function": TIDE["function"] | {"strict": True}}]},
        ),
    ],
)
def test_a_reply_that_fails_its_check_is_an_error(scripted, script, fields):
    scripted.executor.script = [script]
    response = post(scripted, **fields)
    assert (response.status_code, response.json()["error"]["code"]) == (
        422,
        "constraint_not_satisfied",
    )
    stream = scripted.client.chat.completions.create(
        model="m", messages=[user("a")], stream=True, extra_body=fields
    )
    with pytest.raises(openai.APIError, match="does not satisfy"):
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("thought", "fields", "expected"),
    [
        (True, {}, ("One {} two three four five six seven eight", '{"a": 1}', "stop")),
        (False, {"reasoning_effort": "none"}, ("", '{"a": 1}', "stop")),
        (True, {"max_completion_tokens": 8}, ("One {} two three four five six", "", "length")),
    ],
)
def test_a_schema_with_thinking(scripted, stream, thought, fields, expected):
    scripted.executor.script = [
        "<think>One {} two three four five six seven eight</think>" * thought,
        '{"a": 1}',
    ]
    response = post(scripted, response_format={"type": "json_object"}, stream=stream, **fields)
    if stream:
        *events, done = response.text.strip().split("\n\n")
        choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
        assert done == "data: [DONE]"
    else:
        choices = response.json()["choices"]
    parts = [choice.get("delta", choice.get("message")) for choice in choices]
    joined = ("".join(part.get(key) or "" for part in parts) for key in ("reasoning", "content"))
    assert (*joined, choices[-1]["finish_reason"]) == expected


@pytest.mark.parametrize("with_tools", [False, True])
@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"guided_regex": r"\n[a-z]+"}, "\nyes"),
        ({"guided_regex": r"\s{3}yes\n"}, "\n\n\tyes\n"),
        ({"guided_choice": ["no", " yes"]}, " yes"),
        ({"guided_choice": ["\n"]}, "\n"),
        ({"ebnf": 'root ::= [ \\n] "yes"'}, "\nyes"),
        ({"structural_tag": {"begin": "\n<p>", "end": "</p>", "schema": {}}}, "\n<p>1</p>"),
    ],
)
def test_whitespace_that_a_constraint_begins_with_survives_thinking(
    scripted, fields, content, with_tools
):
    scripted.executor.script = ["<think>Hm.</think>\n\n", content]
    response = post(scripted, **fields, tools=[TIDE] if with_tools else None)
    message = response.json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", content)


def test_stop_tokens_that_leave_a_grammar_no_way_on(real, smol):
    seven = smol.tokenizer.token_to_id("7")
    response = post(real, guided_choice=["a 7 b"], stop_token_ids=[seven], min_tokens=5)
    assert response.status_code == 422 and "stop_token_ids" in response.json()["error"]["message"]
