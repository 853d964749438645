"""What we emit, we accept back: wherever the token limit cut it, and on every API."""

import json
import random

import pytest

from support.conversations import TIDE, assistant, call, result, user
from support.models import served, variant
from support.paths import DATA
from support.responses import respond
from support.servers import in_thread
from support.steered import EXECUTOR

PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", **TIDE["function"]}, PATCH, SEARCH]
# An emoji in several tokens, one in two escapes, and half of one.
CALLS = [
    ("lookup_tide", r'{"harbor": "😀\ud83e\udd80\"", "days": 2}'),
    ("patch", r'{"input": "a\n\ud83e"}'),
    ("tool_search", '{"q": 1}'),
]
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"),
    *(f"<|{name}|>" for name in ("start", "channel", "message", "end", "call")),
    *(f"<|tool_call{x}|>" for x in ("_begin", "_argument_begin", "_end")),
    *(f"<|tool_calls_section_{x}|>" for x in ("begin", "end")),
]


def as_json(name, arguments):
    return f'{{"name": "{name}", "arguments": {arguments}}}'


def as_tags(name, arguments):
    pairs = json.loads(arguments.replace(r'\ud83e"', '"')).items()
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def as_section(name, arguments):
    opening = f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>"
    return f"{opening}{arguments}<|tool_call_end|>"


def reply_under(template, calls):
    """Reasoning, text and calls, as a model with that template writes them."""
    tagged = "".join(f"<tool_call>\n{as_json(*each)}\n</tool_call>" for each in calls)
    return {
        "own-alternating": f"Wait.{tagged}",
        "own-json": f"<think>Hm so.</think>Wait.{tagged}",
        "own-tags": "Hm so.</think>Wait." + "".join(as_tags(*each) for each in calls),
        "own-short-ids": f"Wait.[TOOL_CALLS][{', '.join(as_json(*each) for each in calls)}]",
        "own-sections": "Hm so.</think>Wait.<|tool_calls_section_begin|>"
        + "".join(as_section(*each) for each in calls)
        + "<|tool_calls_section_end|>",
        "own-channels": "<|channel|>analysis<|message|>Hm so.<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        " to=functions.{}<|channel|>commentary json<|message|>{}".format(*calls[0]),
    }[template]


@pytest.fixture(
    scope="module",
    params=["alternating", "channels", "json", "sections", "short-ids", "tags"],
)
def server(request, smol):
    name = f"own-{request.param}"
    source = (DATA / f"templates/{name}.jinja").read_text()
    info = variant(smol, source, special=[marker for marker in MARKERS if marker in source])
    with in_thread(served(info, name="m", executor=EXECUTOR)) as running:
        running.template = name
        yield running


@pytest.fixture(params=[8, pytest.param(None, marks=pytest.mark.slow)], ids=["some", "all"])
def cuts(request, server):
    def limits(calls, chance):
        """Sets the script before each. The last cuts nothing."""
        script = reply_under(server.template, calls)
        tokens = server.executor.model.tokenizer.encode(script, add_special_tokens=False).ids
        server.executor.script = ["Done."]
        some = chance.sample(range(1, len(tokens) + 1), request.param or len(tokens))
        for limit in (*some, len(tokens) + 1):
            server.executor.earlier_scripts = [tokens]
            yield limit

    return limits


def chat(server, messages, **fields):
    """The assistant's message, put together as clients do it."""
    body = {"messages": messages, "tools": [TIDE], "reasoning_effort": "low", **fields}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200 and '"error"' not in reply.text, (messages, reply.text)
    if not fields.get("stream"):
        return reply.json()["choices"][0]["message"]
    message = assistant("", reasoning="", tool_calls=[])
    for line in reply.text.split("\n\n")[:-2]:
        delta = json.loads(line.removeprefix("data: "))["choices"][0]["delta"]
        for key in ("content", "reasoning"):
            message[key] += delta.get(key) or ""
        for each in delta.get("tool_calls", ()):
            if "id" in each:
                message["tool_calls"].append(call(each["function"]["name"], "", each["id"]))
            message["tool_calls"][-1]["function"]["arguments"] += each["function"]["arguments"]
    return message


def test_chat_history(server, cuts):
    chance = random.Random(server.template)
    for limit in cuts([CALLS[0], ("lookup_tide", r'{"harbor": "\ud83e"}')], chance):
        message = chat(server, [user("Hi")], max_tokens=limit, stream=chance.random() < 0.5)
        calls = message.get("tool_calls") or []
        results = [result(id=each["id"]) for each in calls if chance.random() < 0.7]
        chat(server, [user("Hi"), message, *(results or [user("Go on")])])
        items = [
            {"type": "function_call", "call_id": each["id"], **each["function"]} for each in calls
        ]
        said = assistant(message["content"] or "")
        respond(server, input=[user("Hi"), said, *items, user("Go on")], store=False)
    assert calls


def answer(item):
    if item["type"] == "tool_search_call":
        return {"type": "tool_search_output", "call_id": item["call_id"], "tools": []}
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "low"}


@pytest.mark.parametrize("calls", [CALLS[:2], CALLS[:0:-1]], ids=["function", "search"])
def test_responses_history(server, cuts, calls):
    chance = random.Random(server.template)
    shared = {"tools": TOOLS, "reasoning": {"effort": "low"}}
    for limit in cuts(calls, chance):
        stream = chance.random() < 0.5
        first = respond(server, input="Hi", max_output_tokens=limit, stream=stream, **shared)
        called = [item for item in first["output"] if "call_id" in item]
        more = [answer(item) for item in called if chance.random() < 0.7] or [user("Go on")]
        dropped = chance.choice([(), ("id", "status")])  # Some clients send back only the rest.
        replayed = [{k: v for k, v in x.items() if k not in dropped} for x in first["output"]]
        chained = {"previous_response_id": first["id"], "store": False, **shared}
        respond(server, input=[user("Hi"), *replayed, *more], store=False, **shared)
        respond(server, input=more, **chained)
        compacted = server.http.post("/v1/responses/compact", json={"model": "m", **chained})
        assert compacted.status_code == 200, compacted.text
        respond(server, input=[*compacted.json()["output"], *more], store=False, **shared)
    assert called
