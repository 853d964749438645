"""The plugin API, its manual and its example."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import tokenlane
from support.conversations import TIDE, tool, user
from support.made_up import family
from support.models import SMOL, served, variant
from support.paths import ROOT
from support.plugins import Gate, Trouble
from support.servers import in_thread, launched, wait_for
from support.steered import EXECUTOR
from tokenlane import (
    ConfigError,
    InputProcessor,
    InputStage,
    OutputProcessor,
    OutputStage,
    OutputStream,
    Replacing,
    RequestError,
    Text,
    Token,
    ToolCallArguments,
)
from tokenlane.pipeline import registry
from tokenlane.testing import Harness

EXAMPLE = ROOT / "examples/mask_emails"
MANUAL = (ROOT / "docs/plugins.md").read_text()


def test_the_manual_builds_the_example_and_it_works_in_a_real_server(smol, tmp_path):
    files = re.findall(r"In `([\w.]+)`:\n\n```\w+\n(.*?)```", MANUAL, re.DOTALL)
    assert dict(files) == {
        file.name: file.read_text() for file in EXAMPLE.glob("*.*") if file.is_file()
    }
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", site, source], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=source, env=environment, check=True)

    mask = "person1@masked.invalid"
    body = {"model": "private", "messages": [user("Write to ann@example.com")]}
    with launched(tmp_path, "-c", str(source / "deployment.yaml"), path=site) as server:
        assert mask in server.http.post("/explain", json=body).json()["prompt"]
        create = server.client.chat.completions.create
        # The constraint allows either spelling, and the bias makes the model write the mask.
        either = [mask, "ann@example.com"]
        body["logit_bias"] = {smol.tokenizer.token_to_id("person"): 100}
        chunks = create(**body, stream=True, extra_body={"guided_choice": either})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == either[1]
        with pytest.raises(openai.UnprocessableEntityError):  # The check sees what the client does.
            create(**body, extra_body={"guided_choice": [mask]})
        forced = {"tools": [tool("send", to={"enum": either})], "tool_choice": "required"}
        (call,) = create(**body, **forced, parallel_tool_calls=False).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"to": "ann@example.com"}


def test_the_cache_example():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    subprocess.run(command, cwd=ROOT / "examples/response_cache", check=True)


def test_a_cached_reply_keeps_its_prompts_logprobs(tmp_path):
    flags = (SMOL, "--set", "middleware=['response_cache:ResponseCache']")
    body = {"prompt": "a b c", "echo": True, "logprobs": 0, "temperature": 0, "max_tokens": 1}
    with launched(tmp_path, *flags, path=ROOT / "examples/response_cache") as server:
        first, second = (server.http.post("/v1/completions", json=body).json() for _ in range(2))
    assert second["choices"][0].pop("plugin_data") == [{"name": "cached", "data": True}]
    assert second["choices"] == first["choices"]


def test_the_retrieval_example(tmp_path):
    folder, answer = ROOT / "examples/retrieval", "At nine [1], not [7]."
    scripted = {"kind": "tokenlane.testing:ScriptedExecutor", "reply": answer}
    flags = ("-c", folder / "deployment.yaml", "--set", f"models.0.executor={json.dumps(scripted)}")
    with launched(tmp_path, *flags, "--set", f"models.0.source={SMOL}", path=folder) as server:
        for question, page in (("When does the boat go?", "ferry"), ("Any pastries?", "bakery")):
            response = server.client.responses.create(model="librarian", input=question)
            (cited,) = response.output[0].content[0].annotations
            assert cited.url == f"https://example.com/{page}"
            assert response.output_text[cited.start_index : cited.end_index] == "[1]"


@pytest.fixture
def reference(monkeypatch):
    """The code in the manual's reference, as a module."""
    module = type(sys)("manual")
    vars(module).update({name: getattr(tokenlane, name) for name in tokenlane.__all__})
    for code in re.findall(r"```python\n(.*?)```", MANUAL.partition("## Reference")[2], re.DOTALL):
        exec(code, vars(module))
    monkeypatch.setitem(sys.modules, "manual", module)
    return module


def test_an_async_processor_with_options_and_a_refusal(reference):
    harness = Harness(input=[{reference.WordLimit: {"words": 3}}])
    assert harness.chat("a b c").text == "Hello."
    for limit, expected in ((2, (413, "messages")), ("two", (400, "word_limit"))):
        with pytest.raises(RequestError) as refusal:
            harness.chat({"messages": [user("a b c")], "word_limit": limit})
        assert (refusal.value.status, refusal.value.param) == expected


def test_the_manuals_middleware(reference):
    harness = Harness(middleware=[reference.AskAnother], models={"large": "Nine."})
    assert harness.chat("When?", "At ten.").text == "At ten."
    result = harness.chat("When?", "I don't know.")
    assert (result.text, len(result.prompts)) == ("Nine.", 2)


def test_the_manuals_meter(reference):
    meters = []

    class Found(reference.Meter):
        def start(self):
            super().start()
            meters.append(self)

    with Harness(output=[Found]) as harness:
        for team in ("ana", "bo", "ana"):
            harness.chat("Hi", "abc", caller=team)
    wait_for(lambda: meters[0].tokens == {"ana": 8, "bo": 4})


def test_an_installed_plugins_formats_are_detected(reference, smol, tmp_path, monkeypatch, caplog):
    (metadata := tmp_path / "manual-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: manual\nVersion: 1\n")
    entries = "a_calls = manual:CALLS\na_thoughts = manual:THOUGHTS\nbroken = manual:NOTHING\n"
    (metadata / "entry_points.txt").write_text(f"[tokenlane.formats]\n{entries}")
    try:
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            registry.rescan()
            info = served(
                variant(smol, family("<call>{{ name }} {{ arguments|tojson }}</call>"))
            ).info
    finally:
        registry.rescan()
    assert (info.tool_format, info.reasoning_format) == ("a_calls", "a_thoughts")
    assert "`broken` cannot be imported" in caplog.text


def test_formats_of_a_plugin(reference, smol):
    chain = [
        {"split_reasoning": {"format": "manual:THOUGHTS"}},
        {"parse_tools": {"format": "manual:CALLS"}},
    ]
    with in_thread(served(smol, executor=EXECUTOR, output=["detokenize", *chain])) as server:
        server.executor.script = ['<mull>Hm.</mull><call>lookup_tide {"harbor": "Osk"}</call>']
        reply = server.http.post(
            "/v1/chat/completions", json={"messages": [user("a")], "tools": [TIDE]}
        )
    message = reply.json()["choices"][0]["message"]
    assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == (
        "Hm.",
        "lookup_tide",
    )


def test_a_failure_names_the_processor():
    with pytest.raises(RequestError, match="`Trouble` failed: KeyError") as failure:
        Harness(input=[Trouble]).chat({"messages": [user("a")], "trouble": "raise"})
    assert "secret" not in str(failure.value)


def test_a_slow_processor_stalls_nobody_and_may_end_the_reply(smol, monkeypatch):
    model = served(smol, executor=EXECUTOR, output=["detokenize", "support.plugins:Gate"])
    model.executor.script = ["One, two"]
    with in_thread(model) as server, ThreadPoolExecutor(20) as pool:

        def ask(**fields):
            return server.http.post("/v1/completions", json={"prompt": "a", **fields}).json()[
                "choices"
            ][0]["text"]

        with monkeypatch.context() as patch:
            patch.setattr(Gate, "closed", True)
            waiting = [pool.submit(ask, wait=True) for _ in range(20)]
            wait_for(lambda: len(model.executor.requests) == 20)
            assert ask() == "One"
        assert {each.result() for each in waiting} == {"One"}
    assert model.executor.aborts == 21


def replacing(stream):
    return Harness(
        output=[type("Step", (OutputProcessor,), {"open": lambda self, request: stream()})]
    )


def test_the_cut_check_catches_a_naive_processor():
    class Naive(OutputStream):
        def feed(self, event):
            return [Text(event.text.replace("cat", "dog"))]

    with pytest.raises(AssertionError, match="cut as"):
        replacing(Naive).assert_cuts_do_not_matter("a", "a cat")


def test_replacing():
    rng, table = random.Random(0), {"ab": "1", "aba": '"', "bb": ""}
    harness = replacing(lambda: Replacing(table))
    for _ in range(15):
        text = "".join(rng.choices("abc", k=12))
        assert harness.chat("a", text).text == re.sub("aba|ab|bb", lambda m: table[m[0]], text)
        harness.assert_cuts_do_not_matter("a", text)
    call = (
        '<think>ab</think><tool_call>{"name": "lookup_tide", "arguments": {"x": "aba"}}</tool_call>'
    )
    result = harness.chat({"messages": [user("a")], "tools": [TIDE]}, call)
    assert (result.reasoning, result.tool_calls) == ("1", [("lookup_tide", '{"x": "\\""}')])


@pytest.mark.parametrize("ascii_only", [True, False])
def test_replacing_keeps_arguments_valid_and_sees_through_escapes(ascii_only):
    table = {"now": "later", "1234": "*", "José😀": '"'}
    given = {"a": "hurt\now now", "pin": 1234, "b": ["José😀\\", "1234", "no"]}
    expected = {"a": "hurt\now later", "pin": 1234, "b": ['"\\', "*", "no"]}
    text = json.dumps(given, ensure_ascii=ascii_only)
    for chunks in (list(text), *([text[:at], text[at:]] for at in range(len(text)))):
        stream = Replacing(table)
        events = [event for chunk in chunks for event in stream.feed(ToolCallArguments(0, chunk))]
        assert json.loads("".join(e.text for e in (*events, *stream.flush("stop")))) == expected


def test_an_async_processor_may_count_tokens_through_another_or_try_to_exit():
    class Counting(InputProcessor):
        async def process(self, request):
            request.state["count"] = self.count_tokens(request)
            if request.extra.get("leave"):
                sys.exit(1)

    harness = Harness(input=[Counting, Counting, Trouble])
    for fields in ({"leave": True}, {"trouble": "exit"}):
        with pytest.raises(RequestError, match="failed: SystemExit"):
            harness.prepare({"messages": [user("a")], **fields})
    request = harness.prepare("a")
    assert request.state["count"] == len(request.token_ids)


def test_the_harness_takes_steps_of_any_stage():
    class Encode(InputProcessor):
        stage = InputStage.TOKENIZE

        def process(self, request):
            request.token_ids = [1, 2]

    class Twice(OutputProcessor):
        stage = OutputStage.TOKENS

        def open(self, request):
            return Doubling()

    class Doubling(OutputStream):
        def feed(self, event):
            return [event] * (2 if isinstance(event, Token) else 1)

    harness = Harness(input=[Encode], output=[Twice])
    assert (harness.prepare("a").token_ids, harness.chat("a", "ab").text) == ([1, 2], "aabb")


def test_a_near_miss_inside_options_gets_a_suggestion():
    with pytest.raises(ConfigError, match=r"`caps.max_token`.*did you mean `max_tokens`"):
        Harness(input=[{"sampling_defaults": {"caps": {"max_token": 3}}}])
