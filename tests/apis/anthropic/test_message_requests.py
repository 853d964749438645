"""What a Messages request puts into the prompt, and what it is refused for."""

import base64
import json

import pytest
from anthropic.types.beta import BetaMessageTokensCount

from support import conversations, pictures
from support.conversations import assistant, system, user
from support.messages import (
    CALL,
    TIDE,
    both,
    create,
    last_prompt,
    message_of,
    post,
    prompt,
    refusal,
    result,
    text,
    use,
)
from support.models import seeing, served, variant
from support.paths import DATA
from support.servers import in_thread
from support.steered import EXECUTOR

RECORDED = {x.stem: json.loads(x.read_text()) for x in (DATA / "messages_requests").iterdir()}
LATER = {"name": "later", "description": "Comes late.", "input_schema": {}, "defer_loading": True}
LATE_CALL = '<tool_call>\n{"name": "later", "arguments": {}}\n</tool_call>'
PNG = base64.b64encode(pictures.saved(pictures.noise(0))).decode()
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
NOTE = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Ebb."}}


def send(server, name):
    recorded = RECORDED[name]
    return server.http.post(recorded["path"], json=recorded["body"], headers=recorded["headers"])


def change(kind, name):
    return system([{"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}])


@pytest.mark.parametrize("name", sorted(RECORDED))
def test_recorded_requests(scripted, name):
    scripted.executor.script = [answer := '{"city": "Paris"}']
    reply = send(scripted, name)
    if "thread" in RECORDED[name]["body"]:
        assert reply.status_code == 400
        assert reply.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}
    elif "count_tokens" in RECORDED[name]["path"]:
        assert BetaMessageTokensCount.model_validate(reply.json()).input_tokens > 5
    elif name == "claude-code-3":  # It has a picture.
        assert reply.status_code == 400 and "messages[3].content[0].content[0]" in reply.text
    else:
        assert message_of(reply)["content"] == [text(answer)]


def test_claude_codes_turns_share_their_start(scripted):
    send(scripted, "claude-code-1")
    first = last_prompt(scripted)
    assert "billing" not in first and "DeferredToolPlaceholder" not in first
    assert first.index("Help with code.") < first.index("Weather") < first.index("shell is bash")
    send(scripted, "claude-code-2")
    assert last_prompt(scripted).startswith(first)
    send(scripted, "claude-code-5")
    before, after = last_prompt(scripted).split("Edit a notebook")
    assert first.startswith(before) and "About NotebookEdit." in after


def test_the_prompt_is_that_of_the_same_chat(scripted):
    chat = [system("Be brief."), *conversations.tool_loop(content="Wait.", reasoning="Hm.")]
    scripted.client.chat.completions.create(
        model="m", messages=[*chat, user("Quick")], tools=[conversations.TIDE]
    )
    expected = last_prompt(scripted)
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "another server's"}
    turns = [
        user("How is the tide?"),
        assistant([{"type": "redacted_thinking", "data": "x"}, thought, text("Wait.")]),
        assistant([use(harbor="Osk")]),
        user([text("Quick"), result([text("low tide")])]),
    ]
    fields = {"system": "x-anthropic-billing-header: 1;\nBe brief.", "tools": [TIDE]}
    assert prompt(scripted, *turns, **fields) == expected
    counted = post(scripted, "/count_tokens", messages=turns, max_tokens=None, **fields).json()
    assert counted == {"input_tokens": len(scripted.executor.requests[-1].token_ids)}


def test_pictures_in_messages_results_and_documents(smol):
    with in_thread(served(seeing(smol), name="m", executor=EXECUTOR)) as server:
        document = {"type": "document", "source": {"type": "content", "content": [IMAGE]}}
        turns = user([IMAGE, text("A")]), assistant([use()]), user([result([IMAGE]), document])
        assert prompt(server, *turns).count("<image>") == 3
        assert len(server.executor.requests[-1].images) == 3


def test_documents_and_other_results(scripted):
    file = {"type": "document", "source": {"type": "base64", "data": "Rmxvb2Qu"}, "title": "Log"}
    found = {
        "type": "search_result",
        "source": "a.example",
        "title": "T",
        "content": [text("Neap")],
    }
    page = {"type": "web_search_result", "title": "Tides", "url": "u", "encrypted_content": "zzz"}
    shown = prompt(
        scripted,
        user([NOTE | {"context": "Old."}, found]),
        assistant(
            [
                use("s1", "web_search", query="tide") | {"type": "server_tool_use"},
                {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [page]},
                {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
                use(),
            ]
        ),
        user([result([text("No such harbor."), file], is_error=True)]),
    )
    order = ["Old.", "Ebb.", "a.example", "Neap", "web_search", "Tides", "lookup_tide"]
    places = [shown.index(x) for x in (*order, "Error:\nNo such harbor.", "Log", "Flood.")]
    assert places == sorted(places) and "zzz" not in shown
    upload = {"type": "document", "source": {"type": "file", "file_id": "file-gone"}}
    assert "file-gone" in refusal(scripted, 404, messages=[user([upload])])


def test_a_compaction_stands_for_what_came_before(scripted):
    summary = assistant([{"type": "compaction", "content": "We met."}, text("So.")])
    shown = prompt(scripted, user("Forgotten"), summary, user("Next"), system="Rules.")
    assert "Forgotten" not in shown
    turns = user("Forgotten"), change("addition", "later"), summary, user("Next")
    assert "Comes late." in prompt(scripted, *turns, tools=[TIDE, LATER])
    assert shown.index("Rules.") < shown.index("We met.") < shown.index("So.")


def test_a_system_message_that_is_cleared(scripted):
    turns = [user("A"), system("Just now.") | {"clear_at": "next_user_message"}]
    assert "Just now." in prompt(scripted, *turns)
    assert "Just now." not in prompt(scripted, *turns, assistant("B"), user("C"))


def test_prefill(scripted):
    assert prompt(scripted, user("Hi"), assistant("It is (")).endswith("assistant\nIt is (")
    assert prompt(scripted, user("Hi"), assistant([])) == prompt(scripted, user("Hi"))


def test_thinking_is_switched_and_budgeted(scripted):
    def constraint(**thinking):
        create(scripted, thinking=thinking)
        return scripted.executor.requests[-1].constraint

    assert b'"max_tokens":50' in constraint(type="enabled", budget_tokens=50).grammars[0]
    assert constraint(type="enabled", budget_tokens=1024) is None
    assert not last_prompt(scripted).endswith("</think>")
    assert constraint(type="disabled") is None
    assert last_prompt(scripted).endswith("<think></think>")


def test_effort_reaches_the_template(smol):
    template = "{{ reasoning_effort }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    with in_thread(served(variant(smol, template), name="m", executor=EXECUTOR)) as server:
        assert prompt(server, output_config={"effort": "high"}) == "high|Hi"
        later = {"role": "system", "output_config": {"effort": "low"}}
        assert prompt(server, user("Hi"), later, output_config={"effort": "high"}) == "low|Hi"


@pytest.mark.parametrize(
    ("choice", "calls"),
    [
        ({"type": "any"}, 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1),
        ({"type": "tool", "name": "lookup_tide"}, 1),
        ({"type": "none"}, 0),
    ],
)
def test_tool_choice(scripted, choice, calls):
    scripted.executor.script = [CALL * 2]
    content = both(scripted, tools=[TIDE], tool_choice=choice)["content"]
    assert sum(block["type"] == "tool_use" for block in content) == calls
    assert "Look up the tide" in last_prompt(scripted)
    constraint = scripted.executor.requests[-1].constraint
    assert bool(constraint and constraint.essential) == (choice["type"] in ("any", "tool"))


@pytest.mark.parametrize(
    ("turns", "more", "offered"),
    [
        ([], [], False),
        (
            [
                assistant([use()]),
                user([result([{"type": "tool_reference", "tool_name": "later"}])]),
            ],
            [],
            True,
        ),
        ([change("addition", "later")], [], True),
        ([change("addition", "later"), change("removal", "later")], [], False),
        ([], [{"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}], True),
    ],
)
def test_a_deferred_tool_can_be_called_once_it_is_loaded(scripted, turns, more, offered):
    scripted.executor.script = [LATE_CALL]
    message = create(scripted, messages=[user("Hi"), *turns], tools=[TIDE, LATER, *more])
    assert (message["stop_reason"] == "tool_use") == offered
    assert last_prompt(scripted).count("Comes late.") == bool(turns or more)


def test_tools_defined_inline_by_type_and_with_examples(scripted):
    scripted.executor.script = [LATE_CALL]
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LATER}}
    assert create(scripted, messages=[user("Hi"), system([added])])["stop_reason"] == "tool_use"
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "memory_20250818", "name": "memory"},
        TIDE | {"input_examples": [{"harbor": "Brest"}], "strict": True},
    ]
    shown = prompt(scripted, tools=tools)
    assert all(word in shown for word in ('"restart"', '"old_path"', "Brest"))
    assert scripted.executor.requests[-1].constraint.essential


def test_context_edits(scripted):
    turns = []
    for n in range(3):
        thought = {"type": "thinking", "thinking": f"Thought {n}", "signature": "s"}
        answer = result(f"Result {n} " * 20, f"t{n}")
        turns += [user("Go"), assistant([thought, use(f"t{n}", harbor=f"Port {n}")])]
        turns += [user([answer]), assistant("Done")]

    def edited(edit):
        fields = {"messages": [*turns, user("So?")], "context_management": {"edits": [edit]}}
        applied = both(scripted, **fields)["context_management"]["applied_edits"]
        counted = post(scripted, "/count_tokens", **fields).json()
        assert counted["input_tokens"] == len(scripted.executor.requests[-1].token_ids)
        assert counted["context_management"]["original_input_tokens"] == whole
        shown = last_prompt(scripted)
        kept = [[n for n in range(3) if f"{x} {n}" in shown] for x in ("Thought", "Result", "Port")]
        return [x.get("cleared_tool_uses") or x["cleared_thinking_turns"] for x in applied], kept

    whole = create(scripted, messages=[*turns, user("So?")])["usage"]["input_tokens"]
    every = [0, 1, 2]
    thinking = {"type": "clear_thinking_20251015"}
    assert edited(thinking) == ([2], [[2], every, every])
    uses = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 2}}
    due = uses | {"trigger": {"type": "input_tokens", "value": 100}}
    assert edited(due) == ([1], [every, [1, 2], every])
    assert edited(due | {"clear_tool_inputs": ["lookup_tide"]}) == ([1], [every, [1, 2], [1, 2]])
    for idle in (
        thinking | {"keep": "all"},
        uses,
        uses | {"trigger": {"type": "tool_uses", "value": 3}},
        due | {"exclude_tools": ["lookup_tide"]},
        due | {"clear_at_least": {"type": "input_tokens", "value": 1000}},
    ):
        assert edited(idle) == ([], [every] * 3)


def test_hints_change_nothing_and_sampling_is_passed_on(scripted):
    hints = {
        "metadata": {"user_id": "u"},
        "cache_control": {"type": "ephemeral"},
        "service_tier": "auto",
        "speed": "fast",
        "fallbacks": "default",
        "resumption": {"type": "disabled"},
        "mcp_servers": [],
        "output_config": {"task_budget": {"type": "tokens", "total": 9}},
        "diagnostics": {"previous_message_id": "msg_1"},
        "unheard_of": 1,
    }
    assert prompt(scripted) == prompt(scripted, temperature=0.5, top_k=3, top_p=0.25, **hints)
    sent = scripted.executor.requests[-1]
    assert (sent.temperature, sent.top_k, sent.top_p, sent.max_tokens) == (0.5, 3, 0.25, 200)


def saying(*blocks):
    return {"messages": [user(blocks)]}


SCHEMA = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
REFUSED = {
    "`max_tokens` is required": {"max_tokens": None},
    "`container`": {"container": "c"},
    "`mcp_servers`": {"mcp_servers": [{"type": "url", "name": "n", "url": "u"}]},
    "`compaction`": {"compaction": {"type": "summarize"}},
    "`compact_20260112`": {"context_management": {"edits": [{"type": "compact_20260112"}]}},
    "`context_management.edits[0].type`": {"context_management": {"edits": [{"type": "x"}]}},
    "`fallbacks`": {"fallbacks": [{"model": "m"}]},
    "`resumption`": {"resumption": {"type": "enabled"}},
    "`billing_policy`": {"billing_policy": {"bill_to": "user_profile"}},
    "`n`": {"n": 2},
    "`bootstrap_host`": {"bootstrap_host": "h"},
    "`thinking.budget_tokens`": {"thinking": {"type": "enabled"}},
    "`web_search_20250305`": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    "`tools[0].input_schema` is required": {"tools": [{"name": "a"}]},
    "`tools[1].name`": {"tools": [TIDE, TIDE]},
    "`tools[0].allowed_callers`": {"tools": [TIDE | {"allowed_callers": ["code_execution"]}]},
    "`tool_choice`": {"tool_choice": {"type": "any"}},
    "`tool_choice.name`": {"tools": [TIDE], "tool_choice": {"type": "tool"}},
    "`gone`, which has not been defined": {"messages": [user("Hi"), change("addition", "gone")]},
    "`system[0].type`": {"system": [IMAGE]},
    "`messages[0].role`": {"messages": [{"role": "tool", "content": "a"}]},
    "`messages[0].content`": {"messages": [{"role": "user"}]},
    "nothing to answer": {"messages": [assistant([])]},
    "`video`": saying({"type": "video"}),
    "`tool_use` cannot stand here": saying(use()),
    "`container_upload`": saying({"type": "container_upload", "file_id": "f"}),
    "`messages[0].content[0].citations`": saying(NOTE | {"citations": {"enabled": True}}),
    "`messages[0].content[0].status`": saying(result(status="running")),
    "oversized_image`": saying(IMAGE | {"transformations": {"oversized_image": "error"}}),
    "prefilled": {"messages": [user("Hi"), assistant("{")], "output_config": SCHEMA},
    "`limits.stop_strings`": {"stop_sequences": ["a"] * 257},
    "`limits.stop_length`": {"stop_sequences": ["a" * 1025]},
    "`limits.tools`": {"tools": [TIDE] * 1025},
    "`limits.messages`": saying(*[result()] * 10_001),
    "`limits.schema_size`": {"output_config": {"format": {"schema": {"title": "a" * 2**20}}}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_their_cause(scripted, cause):
    assert cause in refusal(scripted, **REFUSED[cause])
    assert not scripted.executor.requests
