"""The items of Codex, of other servers and of the future."""

import json
from typing import get_args, get_type_hints

import pytest
from openai.types.responses import ResponseInputItemParam, ResponseItemList

from support.conversations import assistant, user
from support.responses import last_prompt, respond

TRIGGER = {"type": "compaction_trigger"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
TIDE = {"type": "function", "name": "tide", "description": "Knows the sea."}
SEARCHED = [
    {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "tides"}},
    {
        "type": "tool_search_output",
        "call_id": "s",
        "tools": [{"type": "namespace", "name": "sea", "tools": [TIDE]}],
    },
]


def called(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def carried_on(server, items, **fields):
    """Returns the prompt of the turn after, and checks what was stored."""
    first = respond(server, input=[user("Hi"), *items, user("And?")], **fields)
    page = server.http.get(f"/v1/responses/{first['id']}/input_items")
    ResponseItemList.model_validate_json(page.text, strict=True)
    respond(server, input="So?", previous_response_id=first["id"], **fields)
    return last_prompt(server)


def test_a_search_is_made_and_what_it_finds_can_be_called(scripted):
    scripted.executor.script = [called("tool_search", query="tides")]
    first = respond(scripted, input="Hi", tools=[SEARCH], stream=True)
    (search,) = first["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "tides"})
    scripted.executor.script = [called("sea__tide")]
    found = SEARCHED[1] | {"call_id": search["call_id"]}
    second = respond(scripted, input=[found], tools=[SEARCH], previous_response_id=first["id"])
    assert [(x["namespace"], x["name"]) for x in second["output"]] == [("sea", "tide")]
    assert "Knows the sea." in last_prompt(scripted)
    assert "can now be called: sea__tide" in last_prompt(scripted)


def test_a_found_tool_never_gets_in_the_way(scripted):
    tools = [{"name": "x" * 200}, TIDE | {"description": "Found."}, {"type": "web_search"}]
    items = [SEARCHED[0], SEARCHED[1] | {"tools": tools}]
    for declared in (TIDE, TIDE | {"type": "custom"}):
        prompt = carried_on(scripted, items, tools=[declared])
        assert "Knows the sea." in prompt and "Found." not in prompt


@pytest.mark.parametrize(
    ("items", "shown"),
    [
        (SEARCHED, '"name": "tool_search", "arguments": {"query": "tides"}'),
        ([{"type": "file_search_call", "queries": ["a"], "results": [{"text": "Noon"}]}], "Noon"),
        ([{"type": "mcp_call", "name": "f", "arguments": "{}", "output": "Noon"}], "tool\nNoon"),
        ([{"type": "function_call_output", "output": "Noon"}], "Noon"),
        ([{"type": "current_time_reminder", "current_time": "12:00"}], "time is 12:00"),
        (
            [{"type": "agent_message", "content": [{"text": "Noon"}, {"encrypted_content": "x"}]}],
            "user\nNoon",
        ),
        (
            [
                {"type": "local_shell_call", "call_id": "c", "action": {"command": ["date"]}},
                {"type": "local_shell_call_output", "id": "c", "output": "Noon"},
            ],
            '{"command": ["date"]}}\n</tool_call><|im_end|>\n<|im_start|>tool\nNoon',
        ),
    ],
)
def test_items_that_carry_something_reach_the_model(scripted, items, shown):
    assert shown in carried_on(scripted, items)


@pytest.mark.parametrize(
    "item",
    [
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}},
        {"type": "image_generation_call", "result": "AAAA"},
        {"type": "compaction", "encrypted_content": "of another server"},
        {"type": "compaction_summary", "encrypted_content": "of another server"},
        {"type": "context_compaction"},
        {"type": "from_the_future", "call_id": 1, "output": 2, "role": "system", "tools": 3},
    ],
    ids=lambda item: item["type"],
)
def test_other_items_are_skipped_and_logged(scripted, caplog, item):
    assert carried_on(scripted, [item]) == carried_on(scripted, [])
    assert caplog.text.count("Skipped items") == 1


def test_no_type_that_the_sdk_knows_is_refused(scripted):
    hints = (get_type_hints(each).get("type") for each in get_args(ResponseInputItemParam))
    kinds = {kind for hint in hints for kind in get_args(hint) if isinstance(kind, str)}
    fields = {"call_id": "c", "name": "f", "arguments": "{}", "input": "", "output": "o"}
    fields |= {"encrypted_content": "x", "summary": []}
    assert "web_search_call" in kinds
    for kind in kinds - {"message"}:
        tools = {"tools": []} if kind in ("additional_tools", "tool_search_output") else {}
        carried_on(scripted, [{"type": kind, **fields, **tools}])


@pytest.mark.parametrize("how", [{}, {"stream": True}, {"stream": True, "background": True}])
def test_a_trigger_gives_one_compaction(scripted, how):
    scripted.executor.script = ["They chose Tuesday."]
    history = [user("Which day?"), *SEARCHED, assistant("A very long answer."), TRIGGER]
    first = respond(scripted, input=history, **how)
    (compaction,) = first["output"]
    assert (first["status"], compaction["type"]) == ("completed", "compaction")
    for fields in (
        {"input": "And?", "previous_response_id": first["id"]},
        {"input": [*history, compaction, user("And?")]},
        {"input": [history[0], compaction, user("And?")]},
    ):
        assert respond(scripted, **fields)["output"][0]["type"] == "message"
        prompt = last_prompt(scripted)
        texts = ("Which day?", "They chose Tuesday.", "Knows the sea.", "A very long answer.")
        assert list(map(prompt.count, texts)) == [1, 1, 1, 0]


def test_a_trigger_keeps_to_the_token_limit(scripted):
    response = respond(scripted, input=[user("Hi"), TRIGGER], max_output_tokens=1, store=False)
    assert (response["status"], response["usage"]["output_tokens"]) == ("completed", 1)


def test_a_configuration_update_holds_until_the_next(scripted):
    def after(*updates):
        items = [{"type": "configuration_update", **update} for update in updates]
        return carried_on(scripted, items, tools=[TIDE])

    off, on = ({"reasoning": {"effort": effort}} for effort in ("none", "high"))
    reference = {"type": "function", "name": "tide"}
    removal = {"tools": {"remove": [reference]}}
    assert after(on, off, removal).endswith("<think></think>")
    assert not after(off, on).endswith("<think></think>")
    assert "tide" not in after(removal)
    assert "tide" in after(removal, {"tools": {"add": [{"reference": reference}]}})
    replaced = after({"tools": {"replace": [{"definition": {"type": "function", "name": "wind"}}]}})
    assert "wind" in replaced and "tide" not in replaced
    scripted.executor.script = ["{}"]
    after({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}}})
    assert scripted.executor.requests[-1].constraint.param == "text.format"
