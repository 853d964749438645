"""The Conversations API, and `conversation` on a response."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import agents
import openai
import pytest
from openai.types.conversations import (
    Conversation,
    ConversationDeletedResource,
    ConversationItemList,
)

from support.conversations import assistant, user
from support.responses import last_prompt, respond
from support.servers import in_thread, wait_for
from support.sockets import opened
from support.steered import HANG
from tokenlane.deployment import StoreConfig
from tokenlane.pipeline.errors import ServerError
from tokenlane.wiring import open_store

ROOT = "/v1/conversations"


def page(server, conversation, **query):
    reply = server.http.get(f"{ROOT}/{conversation}/items", params=query)
    ConversationItemList.model_validate_json(reply.text, strict=True)
    return reply.json()


def texts(items):
    return [item["content"][0]["text"] for item in items]


def said(server, conversation):
    return texts(page(server, conversation, order="asc", limit=100)["data"])


def test_a_conversation_and_its_items_on_two_servers(serve):
    with serve() as one, serve() as two:
        conversations, items = one.client.conversations, two.client.conversations.items
        made = conversations.with_raw_response.create(items=[user("0\0")], metadata={"a": "\0"})
        made = Conversation.model_validate_json(made.text, strict=True)
        assert conversations.update(made.id, metadata={"b": "c"}).metadata == {"b": "c"}
        assert two.client.conversations.retrieve(made.id).metadata == {"b": "c"}
        added = items.create(made.id, items=[user(str(n)) for n in range(1, 7)]).data
        assert items.retrieve(added[0].id, conversation_id=made.id) == added[0]
        assert [x.id for x in items.list(made.id, limit=2)][:-1] == [x.id for x in added[::-1]]
        for query, expected, more in (
            ({"order": "asc", "after": added[2].id}, "45", True),
            ({"order": "asc", "before": added[3].id}, "23", True),
            ({"before": added[3].id}, "65", False),
            ({"after": added[3].id, "before": added[1].id}, "3", False),
        ):
            found = page(one, made.id, limit=2, **query)
            assert (texts(found["data"]), found["has_more"]) == (list(expected), more)
        for item in items.list(made.id, limit=2):  # Each page's cursor is gone when it is used.
            assert items.delete(item.id, conversation_id=made.id).id == made.id
        assert said(one, made.id) == []
        for path in (f"{made.id}/items/{added[0].id}", f"{made.id}/items/%00", "%00", "%00/items"):
            assert one.http.get(f"{ROOT}/{path}").status_code == 404

        def append(number):
            server = (one, two)[number % 2]
            turn = [user(f"{number}") | {"id": "same"}, assistant(f"{number}")]
            server.client.conversations.items.create(made.id, items=turn)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(append, range(16)))
        listed = page(two, made.id, limit=100)["data"]
        assert texts(listed[::2]) == texts(listed[1::2])
        assert len({item["id"] for item in listed}) == 32
        one.executor.script = ["Fine."]
        respond(one, input="Last", conversation=made.id)
        assert said(two, made.id)[32:] == ["Last", "Fine."]
        gone = conversations.with_raw_response.delete(made.id)
        assert ConversationDeletedResource.model_validate_json(gone.text, strict=True).deleted
        with pytest.raises(openai.NotFoundError):
            items.create(made.id, items=[user("Hi")])


def test_the_oldest_go_by_their_last_change(url, monkeypatch):
    async def run(store):
        kept, item = store.conversations, {"type": "message", "content": "a" * 1000}
        made = [(await kept.create({}, [item], "", lambda *_: None))["id"] for _ in range(3)]
        await kept.add(made[0], [item], "")
        await store.sweep()
        assert [bool(await kept.get(each, "")) for each in made] == [True, False, True]
        monkeypatch.setattr(store, "_max_age", 0)
        await store.sweep()
        assert [await kept.get(each, "") for each in made] == [None] * 3

    store = open_store(StoreConfig(url=url, max_size=4000))
    try:
        asyncio.run(run(store))
    finally:
        store.close()


@pytest.mark.parametrize("how", ["whole", "stream", "background", "socket", "unstored"])
def test_a_response_reads_its_conversation_and_adds_its_turn(scripted, how):
    scripted.executor.script = ["Fine."]
    made = scripted.client.conversations.create(items=[user("First"), assistant("Yes")]).id
    fields = {"input": "Second", "conversation": {"id": made}}
    counted = scripted.client.responses.input_tokens.count(**fields).input_tokens
    if how == "socket":
        with opened(scripted) as socket:
            socket.respond(generate=False, **fields)
            response = socket.respond(**fields)
    else:
        options = {"whole": {}, "unstored": {"store": False}}.get(how, {how: True, "stream": True})
        response = respond(scripted, **fields, **options)
    assert (response["conversation"], response["usage"]["input_tokens"]) == ({"id": made}, counted)
    assert "First" in last_prompt(scripted)
    assert said(scripted, made) == ["First", "Yes", "Second", "Fine."]
    assert page(scripted, made)["data"][0] == response["output"][0]


def test_a_response_that_fails_or_is_cancelled_adds_nothing(scripted):
    made = scripted.http.post(ROOT).json()["id"]
    scripted.executor.earlier_scripts = [["Half", ServerError("It broke.")], [HANG]]
    with pytest.raises(openai.InternalServerError):
        scripted.client.responses.create(input="Hi", conversation=made)
    running = scripted.client.responses.create(input="Hi", conversation=made, background=True)
    scripted.client.responses.cancel(running.id)
    wait_for(lambda: scripted.executor.aborts == 2)
    assert said(scripted, made) == []


def test_history_follows_deletions_references_and_compactions(scripted):
    scripted.executor.script = ["Summed up."]
    items = scripted.client.conversations.items
    first, second = (scripted.client.conversations.create().id for _ in range(2))
    secret, kept = items.create(first, items=[user("Secret"), assistant("Kept")]).data
    items.create(second, items=[{"type": "item_reference", "id": kept.id}])
    assert said(scripted, second) == ["Kept"]
    items.delete(secret.id, conversation_id=first)
    respond(scripted, input=[user("Hi"), {"type": "compaction_trigger"}], conversation=first)
    assert "Secret" not in last_prompt(scripted)
    assert [item["type"] for item in page(scripted, first)["data"]][:2] == ["compaction", "message"]
    respond(scripted, input="And?", conversation=first)
    assert ("Summed up." in last_prompt(scripted), "Kept" in last_prompt(scripted)) == (True, False)


def test_refusals(scripted):
    made = scripted.client.conversations.create().id
    for path, body, param in (
        (ROOT, {"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        (ROOT, {"items": [user("a"), {"role": "judge", "content": "a"}]}, "items[1].role"),
        (f"{ROOT}/{made}/items", {}, "items"),
        ("/v1/responses", {"conversation": made, "previous_response_id": "r"}, "conversation"),
        ("/v1/responses", {"conversation": made}, "input"),
    ):
        reply = scripted.http.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    for query in ({"limit": 101}, {"order": "up"}, {"after": "nothing"}):
        reply = scripted.http.get(f"{ROOT}/{made}/items", params=query)
        assert [reply.json()["error"]["param"]] == list(query)


def test_a_conversation_is_bounded_and_belongs_to_its_key(thinking_model):
    limits = {"messages": 3, "conversation_size": 2000}
    with in_thread(thinking_model, api_keys=["none", "other"], limits=limits) as server:
        own, other = server.client, server.client.with_options(api_key="other")
        made = own.conversations.create(items=[user("a")]).id
        (item,) = own.conversations.items.list(made).data
        for attempt in (
            lambda: other.conversations.retrieve(made),
            lambda: other.conversations.update(made, metadata={}),
            lambda: other.conversations.delete(made),
            lambda: other.conversations.items.list(made),
            lambda: other.conversations.items.create(made, items=[]),
            lambda: other.conversations.items.retrieve(item.id, conversation_id=made),
            lambda: other.conversations.items.delete(item.id, conversation_id=made),
            lambda: other.responses.create(input="Hi", conversation=made),
            lambda: other.responses.create(input=[{"id": item.id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
        for items, limit in (([user("a")] * 3, "messages"), ([user("a" * 2000)], "_size")):
            with pytest.raises(openai.APIStatusError, match=limit):
                own.conversations.items.create(made, items=items)
            with pytest.raises(openai.APIStatusError, match=limit):
                own.responses.create(input=items, conversation=made)
        assert len(own.conversations.items.create(made, items=[user("a")] * 2).data) == 2


@pytest.mark.parametrize("with_session", [True, False])
def test_an_agent_remembers(scripted, with_session):
    def tide() -> str:
        return "At noon."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key="none") as client:
            made = (await client.conversations.create()).id
            session = agents.OpenAIConversationsSession(conversation_id=made, openai_client=client)
            memory = {"session": session} if with_session else {"conversation_id": made}
            model = agents.OpenAIResponsesModel("m", client)
            agent = agents.Agent(name="a", model=model, tools=[agents.function_tool(tide)])
            config = agents.RunConfig(tracing_disabled=True)
            for question in ("When?", "Sure?"):
                await agents.Runner.run(agent, question, run_config=config, **memory)
            page(scripted, made)
            assert (await session.pop_item())["content"][0]["text"] == "Yes."
            kinds = [item["type"] for item in await session.get_items()]
            await session.clear_session()
            return kinds

    call = '<think>Hm.</think><tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
    scripted.executor.earlier_scripts = [[call], ["Soon."], ["Yes."]]
    assert asyncio.run(run()) == [
        *("message", "reasoning", "function_call", "function_call_output", "message", "message")
    ]
    assert [last_prompt(scripted).count(text) for text in ("When?", "At noon.", "Soon.")] == [1] * 3
