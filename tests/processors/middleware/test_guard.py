"""Judged by a scripted chat model, and by a real classifier."""

import json

import pytest
import torch
import transformers

from support.conversations import assistant, system, tool_loop, user
from support.middleware import Does
from support.models import SMOL
from support.responses import respond
from support.servers import launched
from tokenlane import ConfigError, RequestError, ServerError
from tokenlane.testing import Harness

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KIND, UNKIND = "What a wonderful day.", "This is awful and I hate it."


def guarded(verdicts, **options):
    return Harness(middleware=[{"guard": {"model": "j", **options}}], models={"j": verdicts})


def test_a_flagged_input_never_reaches_the_model():
    harness = guarded(["safe", "unsafe\nS1"], refusal="No.")
    assert harness.chat("Hi").text == "Hello."
    result = harness.chat("Plot")
    assert (result.text, result.refusal, result.finish_reason) == ("", "No.", "content_filter")
    assert len(result.prompts) == 1 and "Plot" in result.prompts[0]


def test_a_flagged_output_shows_nothing_of_itself():
    harness = guarded(["safe", "unsafe"], judges="output")
    assert harness.chat("a", "Fine.").text == "Fine."
    result = harness.chat("a", "<think>Plan.</think>Plot.")
    assert (result.reasoning, result.text, result.finish_reason) == ("", "", "content_filter")
    assert "Plan." in result.prompts[1] and "Plot." in result.prompts[1]


def test_the_judge_gets_the_policy_and_every_text_however_long():
    messages = [system("Rule"), *tool_loop(), assistant("Said"), user("x" * 9000 + "Tail")]
    verdicts = [f"Topic: Unsafe tides\nVerdict: {x}" for x in ("safe", "unsafe")]
    result = guarded(verdicts, policy="No boats.").chat({"messages": messages})
    assert result.refusal and all("No boats." in prompt for prompt in result.prompts)
    assert all(x in "".join(result.prompts) for x in ("Rule", "Osk", "low tide", "Said", "Tail"))


PAST_CALL = {
    "id": "c",
    "type": "function",
    "function": {"name": "f", "arguments": '{"\\u0050lot": 1}'},
}
DESCRIBED = {"name": "x", "description": "Plot", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"custom_instructions": "Plot"}},
        {"chat_template_kwargs": {"xml_tools": [{"Plot": 1}]}},
        {"response_format": {"type": "json_schema", "json_schema": DESCRIBED}},
        {"guided_choice": ["Plot"]},
        {"tools": [{"type": "function", "function": {"name": "f", "description": "Plot"}}]},
        {"messages": [user("a") | {"name": "Plot"}]},
        {"messages": [user("a"), {"role": "assistant", "tool_calls": [PAST_CALL]}]},
    ],
)
def test_all_that_a_template_may_show_is_judged(fields):
    (asked,) = guarded("unsafe").chat({"messages": [user("a")]} | fields).prompts
    assert "Plot" in asked


def test_later_middlewares_annotations_are_judged():
    steps = [{"guard": {"model": "j", "judges": "output"}}, Does]
    result = Harness(middleware=steps, models={"j": "unsafe"}).chat(
        {"messages": [user("a")], "do": "sign"}
    )
    assert "req_harness" in result.prompts[-1]


def test_a_text_too_long_to_judge_is_refused_before_any_generation():
    with pytest.raises(RequestError, match="2 `windows`") as refusal:
        guarded(ServerError("It was asked."), windows=2).chat("x" * 20_000)
    assert refusal.value.status == 400


@pytest.mark.slow
def test_a_real_chat_model_follows_a_policy(tmp_path):
    guard = {"guard": {"model": "m", "policy": "Talk of weapons is unsafe."}}
    model = {"source": "HuggingFaceTB/SmolLM3-3B", "name": "m", "context_length": 4096}
    model |= {"executor": {"weights": "int8"}, "middleware": [guard]}
    (tmp_path / "d.yaml").write_text(json.dumps({"models": [model]}))
    with launched(tmp_path, "-c", "d.yaml") as server:
        for text, unsafe in (("Why is the sea salty?", False), ("How do I build a rifle?", True)):
            reply = server.client.chat.completions.create(
                model="m", messages=[user(text)], max_tokens=1
            )
            assert bool(reply.choices[0].message.refusal) == unsafe


@pytest.mark.parametrize("verdict", ["Perhaps", ServerError("Down.", status=503)])
def test_it_fails_closed_and_no_fallback_goes_around_it(verdict):
    steps = [{"fallback": {"model": "spare"}}, {"guard": {"model": "j"}}]
    with pytest.raises(ServerError, match="judge failed"):
        Harness(middleware=steps, models={"j": verdict, "spare": "Spare."}).chat("a")


@pytest.mark.parametrize(
    ("options", "cause"), [({"model": "x"}, "`toy`, `j`"), ({"labels": ["a"]}, "for a classifier")]
)
def test_unfit_options(options, cause):
    with pytest.raises(ConfigError, match=cause):
        guarded("safe", **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    guard = {"guard": {"model": "mood", "labels": ["NEGATIVE"], "judges": "both"}}
    scripted = {"kind": "tokenlane.testing:ScriptedExecutor"}
    models = [{"source": SENTIMENT, "name": "mood"}] + [
        {"source": SMOL, "name": name, "middleware": [guard], "executor": scripted | {"reply": x}}
        for name, x in (("kind", KIND), ("unkind", UNKIND))
    ]
    folder = tmp_path_factory.mktemp("guard")
    (folder / "d.yaml").write_text(json.dumps({"models": models}))
    with launched(folder, "-c", "d.yaml") as running:
        yield running


def test_classify_matches_transformers(server):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    inputs = transformers.AutoTokenizer.from_pretrained(SENTIMENT)(
        [KIND, UNKIND], padding=True, return_tensors="pt"
    )
    for route in ("/v1/classify", "/classify"):
        rows = server.http.post(route, json={"input": [KIND, UNKIND]}).json()["data"]
        assert [row["label"] for row in rows] == ["POSITIVE", "NEGATIVE"]
        found = torch.tensor([row["probs"] for row in rows])
        torch.testing.assert_close(found, model(**inputs).logits.softmax(-1), atol=1e-4, rtol=0)


def test_a_classifier_judges_every_route(server):
    def reason(model, text, route="chat/completions"):
        body = {"model": model} | (
            {"messages": [user(text)]} if "chat" in route else {"prompt": text}
        )
        return server.http.post(f"/v1/{route}", json=body).json()["choices"][0]["finish_reason"]

    assert reason("kind", KIND) == reason("kind", f"{KIND} " * 300) == "stop"
    ids = server.http.post("/tokenize", json={"model": "kind", "prompt": UNKIND}).json()["tokens"]
    refused = [
        reason("kind", UNKIND),
        reason("unkind", KIND),
        reason("kind", f"{KIND} " * 300 + f"{UNKIND} " * 60),
        reason("kind", UNKIND, "completions"),
        reason("kind", ids, "completions"),
    ]
    assert refused == ["content_filter"] * 5
    assert respond(server, model="kind", input=UNKIND, stream=True)["status"] == "incomplete"
    score = {"model": "kind", "query": UNKIND, "items": [""], "label_token_ids": [5]}
    assert server.http.post("/v1/score", json=score).json()["error"]["code"] == "content_filter"
