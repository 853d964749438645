"""Stored and replayed history at its awkward edges."""

import base64
import re

import pytest
from openai.types.responses import Response

from support.conversations import TIDE, assistant, user
from support.models import seeing, served
from support.pictures import noise, saved
from support.responses import last_prompt, respond
from support.servers import in_thread
from support.steered import EXECUTOR
from tokenlane.apis.openai.responses.custom_input import CustomInput
from tokenlane.deployment import InputChains

FUNCTION = {"type": "function", **TIDE["function"]}


def test_an_id_that_a_client_chose_finds_nothing_of_anothers(scripted):
    scripted.executor.script = ["Hello."]
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    secret = thought | {"content": [{"type": "reasoning_text", "text": "ALICE"}]}
    respond(scripted, input=[user("Hi"), secret, assistant("Yes"), user("And?")])
    assert "ALICE" in last_prompt(scripted)
    respond(scripted, input=[user("Ho"), thought, assistant("No"), user("And?")])
    assert "ALICE" not in last_prompt(scripted)
    reference = {"input": [{"type": "item_reference", "id": "rs_1"}]}
    assert scripted.http.post("/v1/responses", json=reference).status_code == 404


def test_a_call_that_was_cut_short_can_be_continued(scripted):
    opening = '<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "'
    scripted.executor.script = [opening + "one two " * 50]
    first = respond(scripted, input="Hi", tools=[FUNCTION], max_output_tokens=40)
    assert first["output"][-1]["status"] == "incomplete"
    scripted.executor.script = ["Hello."]
    for fields in (
        {"previous_response_id": first["id"], "input": "Go on"},
        {"input": [user("Hi"), *first["output"], user("Go on")]},
    ):
        respond(scripted, tools=[FUNCTION], **fields)
        assert "incomplete_arguments" in last_prompt(scripted)


def test_a_conversation_over_the_context_is_compacted_in_pieces(scripted):
    scripted.executor.script = ["A summary of several words."]
    scripted.executor.requests.clear()
    turns = [m for i in range(800) for m in (user(f"Question {i}?"), assistant(f"Answer {i}."))]
    compacted = scripted.client.responses.compact(model="m", input=turns)
    asked = [request.token_ids for request in scripted.executor.requests]
    read = "".join(scripted.executor.model.tokenizer.decode(list(ids)) for ids in asked)
    assert len(asked) > 1
    assert [read.count(message["content"]) for message in turns] == [1] * len(turns)
    respond(scripted, input=[compacted.output[0].model_dump(), user("And?")])
    assert "A summary of several words." in last_prompt(scripted)


def test_input_items_page_both_ways_whatever_their_ids(scripted):
    scripted.executor.script = ["Hello."]
    response = respond(scripted, input=[user(str(i)) | {"id": "same"} for i in range(30)])
    listing = scripted.client.responses.input_items.list
    items = list(listing(response["id"], order="asc", limit=7))
    assert [item.content[0].text for item in items] == list(map(str, range(30)))
    page = listing(response["id"], order="asc", limit=2, extra_query={"before": items[8].id})
    assert page.data == items[6:8]


def test_what_is_echoed_fits_the_sdks_types(scripted):
    scripted.executor.script = ["{}"]
    response = respond(
        scripted,
        input="Hi",
        tools=[FUNCTION],
        tool_choice={
            "type": "allowed_tools",
            "tools": [{"type": "function", "name": "lookup_tide"}],
        },
        text={"format": {"type": "json_schema", "name": None, "schema": {"type": "object"}}},
    )
    assert Response.model_validate(response).tool_choice.mode == "auto"


@pytest.mark.parametrize(("arguments", "text"), [('{"x":1,"input":"ab"}', "ab"), ("[1", "[1")])
def test_custom_input_of_another_shape(arguments, text):
    reader = CustomInput()
    assert reader.feed(arguments) + reader.flush() == text


def test_truncation_also_drops_turns_with_pictures_over_the_limit(smol):
    chain = [{"decode_images": {"max_images": 2}}, "normalize_text", "chat_template", "tokenize"]
    model = served(seeing(smol), name="m", executor=EXECUTOR, input=InputChains(chat=chain))
    url = "data:image/png;base64," + base64.b64encode(saved(noise(0))).decode()
    picture = {"type": "input_image", "image_url": url}
    turns = [m for i in range(5) for m in (assistant(f"Turn {i}"), user([picture]))]
    with in_thread(model) as server:
        assert "max_images" in server.http.post("/v1/responses", json={"input": turns}).text
        respond(server, input=turns, truncation="auto")
        assert re.findall(r"Turn \d", last_prompt(server)) == ["Turn 4"]
