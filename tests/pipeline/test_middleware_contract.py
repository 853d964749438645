"""What the author of a middleware or a processor may rely on, and is told."""

import asyncio
import sys

import pytest

from support.conversations import TIDE, assistant, user
from support.middleware import Stamp
from support.models import THINKING_TEMPLATE, served, variant
from support.plugins import Audit, Meter
from support.responses import respond
from support.servers import in_thread, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane import (
    Annotation,
    ConfigError,
    Finished,
    InputProcessor,
    InputStage,
    Middleware,
    OutputProcessor,
    OutputStream,
    RequestError,
    ServerError,
    Text,
    ToolCallArguments,
    collect,
)
from tokenlane.testing import Harness


def middleware(run):
    return type("Mine", (Middleware,), {"run": run})


def processor(process, **more):
    return type("Mine", (InputProcessor,), {"process": process, **more})


def output(open):
    return type("Mine", (OutputProcessor,), {"open": open})


def stream(**methods):
    return output(lambda self, request: type("Stream", (OutputStream,), methods)())


def test_the_first_is_outermost_and_hooks_nest(tmp_path):
    log = tmp_path / "log"
    stamps = [{Stamp: {"text": text, "log": str(log)}} for text in "AB"]
    with Harness(middleware=stamps) as harness:
        assert harness.chat("a", "-").text == "-BA"
    assert log.read_text().split("\n") == ["start A", "start B", "stop B", "stop A", ""]


def test_a_failed_start_names_its_cause_and_stops_what_has_started(tmp_path):
    log = tmp_path / "log"
    stamps = [{Stamp: {"text": x, "log": str(log), "fails": x == "B"}} for x in "ABC"]
    with pytest.raises(ConfigError, match=r"`Stamp`.*no database"):
        Harness(middleware=stamps)
    assert log.read_text().split("\n") == ["start A", "start B", "stop B", "stop A", ""]


def test_it_sees_the_request_before_the_chain_and_a_copy_shares_nothing():
    async def run(self, request, generate):
        assert request.token_ids is None and request.caller.name == "ana"
        draft = request.copy()
        draft.chat.messages[0].content = "Draft"
        draft.state["seen"] = True
        text = collect([event async for event in generate(draft, model="small")]).text
        assert (request.chat.messages[0].content, request.state) == ("Hi", {})
        request.chat.messages[0].content += text
        async for event in generate(request):
            yield event

    harness = Harness(middleware=[middleware(run)], models={"small": "Sketch"})
    result = harness.chat("Hi", "Done", caller="ana")
    assert ["Draft" in result.prompts[0], "HiSketch" in result.prompt] == [True, True]
    assert (result.text, result.usage.completion_tokens) == ("Done", len("Sketch.Done."))


def test_its_own_finish_is_final_and_a_cut_generation_is_charged():
    async def run(self, request, generate):
        async for event in generate(request):
            yield event
            yield Finished("content_filter")

    result = Harness(middleware=[middleware(run)]).chat("a", "xyz")
    assert (result.text, result.finish_reason) == ("x", "content_filter")
    assert result.usage.completion_tokens >= 1


def test_nothing_is_generated_after_its_own_finish():
    async def run(self, request, generate):
        yield Finished("content_filter")
        async for event in generate(request):
            yield event

    result = Harness(middleware=[middleware(run)]).chat("a")
    assert (result.prompts, result.finish_reason) == ([], "content_filter")


def test_a_plugin_that_exits_is_a_fault_of_the_deployment():
    leaves = processor(None, __init__=lambda *_: sys.exit("set MY_TOKEN"))
    with pytest.raises(ConfigError, match="set MY_TOKEN"):
        Harness(input=[leaves])


async def bad_sampling(self, request, generate):
    request.sampling.max_tokens = "secret"
    yield await anext(generate(request))


async def yields_text(self, request, generate):
    yield "secret"


async def reuses(self, request, generate):
    for _ in range(2):
        async for event in generate(request):
            yield event


async def stray_arguments(self, request, generate):
    yield ToolCallArguments(3, "secret")


async def no_json(self, request, generate):
    yield Annotation("x", object())


async def odd_reason(self, request, generate):
    yield Finished("secret")


async def too_few(self, request):
    yield Text("secret")


def not_async(self, request, generate):
    yield Text("secret")


def bad_messages(self, request):
    request.chat.messages.append({"role": "user", "content": "secret"})


def bad_prompt(self, request):
    request.prompt = "secret"


@pytest.mark.parametrize(
    ("plugins", "told"),
    [
        ({"middleware": middleware(yields_text)}, "wrap text in `Text`"),
        ({"middleware": middleware(bad_sampling)}, "max_tokens` must be a number"),
        ({"middleware": middleware(reuses)}, "request.copy()"),
        ({"middleware": middleware(stray_arguments)}, "does not follow that call's start"),
        ({"middleware": middleware(no_json)}, "not JSON"),
        ({"middleware": middleware(odd_reason)}, "one of stop, length"),
        ({"middleware": middleware(too_few)}, "takes 2 positional arguments"),
        ({"middleware": middleware(not_async)}, "`async def`"),
        ({"output": stream(feed=lambda self, event: None)}, "returned a `NoneType`"),
        ({"output": stream(feed=lambda self, event: event)}, "returned a `Text`"),
        ({"output": stream(feed=lambda self, event: [Text(3)])}, "is no `str`"),
        ({"output": stream(feed=lambda self: [])}, "takes 1 positional argument"),
        ({"output": output(lambda self, request: "secret")}, "not an `OutputStream`"),
        ({"input": processor(bad_messages)}, "a list of `Message`"),
        ({"input": processor(bad_prompt, stage=InputStage.TEXT)}, "`MarkedText`"),
    ],
)
def test_a_mistake_is_explained_and_quotes_no_request(plugins, told, caplog):
    with pytest.raises(ServerError, match="`Mine`") as failure:
        Harness(**{side: [plugin] for side, plugin in plugins.items()}).chat("secret")
    assert told in str(failure.value) and told in caplog.messages[-1]
    assert "secret" not in str(failure.value) + str(caplog.messages)


def test_a_result_that_is_ignored_gets_a_warning(caplog):
    Harness(input=[processor(lambda self, request: request.copy())]).chat("a")
    assert "`Mine` returned a `InputRequest`, which is ignored" in caplog.text


def test_a_run_that_returns_is_refused_at_start():
    async def run(self, request, generate):
        return generate(request)

    with pytest.raises(ConfigError, match="must `yield`"):
        Harness(middleware=[middleware(run)])


def test_async_output_streams():
    class Shouting(OutputStream):
        async def feed(self, event):
            await asyncio.sleep(0)
            yield Text(event.text.upper())

        async def flush(self, reason):
            return [Text(f" ({reason})")]

    async def open(self, request):
        return Shouting()

    harness = Harness(output=[output(open)])
    assert harness.chat("a", "hi").text == "HI (stop)"
    harness.assert_cuts_do_not_matter("a", "hi there")


@pytest.fixture
def watched(smol):
    chains = {"input": {"chat": ["support.plugins:Audit", "default"]}}
    chains["output"] = ["support.plugins:Meter", "default"]
    Meter.endings.clear()
    Audit.runs.clear()
    with in_thread(served(variant(smol, THINKING_TEMPLATE), executor=EXECUTOR, **chains)) as server:
        yield server


def test_a_stream_learns_how_each_reply_ended(watched):
    def ending(script, **fields):
        watched.executor.script = script
        body = {"messages": [user("a")], "stream": True, **fields}
        with watched.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            for line in reply.iter_lines():
                if HANG in script and "one" in line:
                    break
        return wait_for(lambda: Meter.endings and Meter.endings.pop())

    call = '<tool_call>\n{"name": "lookup_tide", "arguments": {}}\n</tool_call>'
    assert ending(["one two"]) == ("stop", 3)
    assert ending(["one two"], max_tokens=1) == ("length", 1)
    assert ending([call], tools=[TIDE])[0] == "tool_calls"
    assert ending(["one"], response_format={"type": "json_object"}) == ("invalid", 2)
    assert ending(["one", RequestError("Gone.", status=503)]) == ("error", 1)
    assert ending(["one", HANG]) == ("abort", 1)
    assert Meter.endings == []


def test_only_one_run_of_a_truncated_request_is_no_trial(watched):
    turns = [x for _ in range(12) for x in (user("word " * 1000), assistant("Yes."))]
    respond(watched, input=[*turns, user("a")], truncation="auto")
    assert len(Audit.runs) > 2 and Audit.runs[-1] is False and all(Audit.runs[:-1])
    for route in ("/tokenize", "/explain"):
        Audit.runs.clear()
        watched.http.post(route, json={"messages": [user("a")]})
        assert Audit.runs == [True]
