"""Items with only the fields that the SDK requires."""

from typing import Any, Literal, Required, Union, get_args, get_origin

import pytest
from openai.types.conversations import ConversationItemList
from openai.types.conversations.conversation_input_item_param import ConversationInputItemParam
from openai.types.responses import ResponseInputItemParam, ResponseItemList
from typing_extensions import get_type_hints, is_typeddict

from support.conversations import user
from support.responses import last_prompt, respond
from tokenlane.apis.openai.responses.conversation import as_messages, unpack
from tokenlane.apis.openai.responses.items import read_items
from tokenlane.apis.openai.store.chains import extend


def least(kind: Any):
    """The smallest value of a type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True).items()
        return {name: least(hint) for name, hint in hints if get_origin(hint) is Required}
    if origin is Literal:
        return arguments[0]
    if origin in (Required, Union):
        return least(arguments[0])
    return {str: "x", int: 1, float: 1.0, bool: True, object: {}, dict: {}}.get(origin or kind, [])


def all_of(union):
    items = (least(kind) for kind in get_args(union))
    return [item for item in items if item.keys() != {"id"}]  # A reference needs a real one.


def test_every_item_is_taken_and_listed(scripted):
    response = respond(scripted, input=[*all_of(ResponseInputItemParam), user("Hi")])
    listed = scripted.http.get(f"/v1/responses/{response['id']}/input_items?limit=100")
    ResponseItemList.model_validate_json(listed.text, strict=True)

    given = all_of(ConversationInputItemParam)
    made = scripted.client.conversations.create(items=given).id
    listed = scripted.http.get(f"/v1/conversations/{made}/items?limit=100")
    assert len(ConversationItemList.model_validate_json(listed.text, strict=True).data) == (
        len(given) - 1  # all but the trigger
    )
    respond(scripted, input="Hello", conversation=made)
    assert "Hello" in last_prompt(scripted)


def call(name, **fields):
    return {
        "type": "function_call",
        "call_id": f"c_{name}",
        "name": name,
        "arguments": "{}",
    } | fields


def output(text, **fields):
    return {"type": "function_call_output", "output": text} | fields


SEARCH = {"type": "tool_search_call", "arguments": {}}
FOUND = {"type": "tool_search_output", "tools": [], "call_id": None}
SHELL = {"type": "local_shell_call", "id": "i", "call_id": "c", "action": {}}
SHELL_OUTPUT = {"type": "local_shell_call_output", "output": "local_shell"}


@pytest.mark.parametrize(
    "items",
    [
        [call("a"), call("b"), output("a"), output("b", call_id=None)],
        [call("a"), call("b"), output("b"), output("a", call_id="c_a")],
        [call("a"), call("b"), output("b", name="b"), output("a", name="a")],
        [call("a"), user("Never mind."), call("b"), output("b")],
        [SEARCH, call("a"), output("a", call_id="c_a"), FOUND],
        [SEARCH, call("a"), output("a"), FOUND],
        [call("a"), SHELL, SHELL_OUTPUT | {"id": "c"}, output("a")],
        [call("a"), SHELL, SHELL_OUTPUT | {"id": "i"}, output("a")],
    ],
)
def test_a_result_without_a_call_id_finds_its_call(items):
    stored = [node.item for node in extend([], read_items(items))]
    messages = as_messages(unpack(stored, None, len(stored), ""), None)
    names = {each.id: each.name for message in messages for each in message.tool_calls or ()}
    results = [message for message in messages if message.role == "tool"]
    assert [names[result.tool_call_id] for result in results] == [
        result.text.replace("No tools were found.", "tool_search") for result in results
    ]
