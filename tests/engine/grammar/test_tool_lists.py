"""Long lists of tools on a real model, and what becomes of compilations that go wrong."""

import asyncio
import json

import jsonschema
import psutil
import pytest

from support.conversations import tool
from support.models import served
from tokenlane.engine.grammar.server import compiler
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.request import Chat, InputRequest, Message, OutputOptions, Sampling

RUNAWAY = {"type": "string", "pattern": r"^(\w+\s?){1,64}$"}


def listed(count, prefix="f"):
    tools = [
        tool(f"{prefix}{number}", **{f"key{number}": {"enum": [number, "x"]}})
        for number in range(count)
    ]
    for number, each in enumerate(tools):
        each["function"]["parameters"]["required"] = [f"key{number}"]
    return tools


@pytest.fixture(scope="module")
def engine(smol):
    """The model, and what runs a coroutine on its executor's loop."""
    with asyncio.Runner() as runner:
        before = set(psutil.Process().children())
        runner.run((model := served(smol)).executor.start())
        (worker,) = set(psutil.Process().children()) - before
        yield model, runner.run, worker
        runner.run(model.executor.stop())


async def calls(model, tools, n=1, **sampling):
    """The prompt has no tools, so only the grammar can make a call valid."""
    request = InputRequest(
        payload=Chat(messages=[Message(role="user", content="Go.")]),
        output=OutputOptions(tools=tools, must_call=True, parallel_tool_calls=False),
        sampling=Sampling(**{"max_tokens": 60, "seed": 0, "temperature": 1.5} | sampling),
    )
    events = [[] for _ in range(n)]
    async for index, new in (await model.generate([request], n)).events():
        events[index] += new
    return [(start.name, text) for each in events for start, text in collect(each)[2]]


@pytest.mark.parametrize("count", [3, 200, 1024])
def test_calls_are_valid_however_many_tools_there_are(engine, count):
    model, run, _ = engine
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in listed(count)}
    made = run(calls(model, listed(count), n=6))
    assert len(made) == 6
    for name, arguments in made:
        jsonschema.validate(json.loads(arguments), schemas[name])


def test_a_runaway_tool_is_loosened_when_called_or_refused_if_it_is_strict(engine, monkeypatch):
    monkeypatch.setattr(compiler, "_SECONDS", (0.7, 0.7, 0.7))
    model, run, _ = engine
    tools = [tool(f"r{number}", a=RUNAWAY, b={"type": "boolean"}) for number in range(9)]
    ((name, _),) = run(calls(model, tools, temperature=0))
    assert name.startswith("r")
    tools[5]["function"]["strict"] = True
    with pytest.raises(RequestError, match="the tool `r5`: it is too complex"):
        run(calls(model, tools))


def slow_to_compile(name):
    """So that its child lives long enough to be found, on a fast machine too."""
    slow = tool(name, **{f"k{n}": {"type": "string", "pattern": r"^\w{1,6}$"} for n in range(4)})
    slow["function"]["strict"] = True
    return slow


async def first_child(fork_server):
    while not (children := fork_server.children()):
        await asyncio.sleep(0.001)
    return children[0]


def test_time_in_which_a_child_does_not_run_is_not_counted(engine, monkeypatch):
    monkeypatch.setattr(compiler, "_SECONDS", (2.0, 0, 0))
    model, run, worker = engine

    async def held_up():
        task = asyncio.create_task(calls(model, [slow_to_compile("slow")]))
        (child := await first_child(*worker.children())).suspend()
        await asyncio.sleep(2.5)
        child.resume()
        return await task

    assert run(held_up())[0][0] == "slow"


def test_a_child_that_is_killed_is_not_the_grammars_fault(engine):
    model, run, worker = engine

    async def killed():
        task = asyncio.create_task(calls(model, [slow_to_compile("killed")]))
        (await first_child(*worker.children())).kill()
        return await task

    assert run(killed())[0][0] == "killed"


def test_the_engine_outlives_its_fork_server(engine):
    model, run, worker = engine
    (fork_server,) = worker.children()
    fork_server.kill()
    assert run(calls(model, listed(5, "after")))[0][0].startswith("after")
    assert model.executor.healthy and worker.status() != psutil.STATUS_ZOMBIE
