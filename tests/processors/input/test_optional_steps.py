"""The input steps that no default chain has."""

from dataclasses import replace

import pytest

from support.conversations import assistant, system, tool_loop, user
from support.models import served
from tokenlane import Capabilities
from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.testing import Harness, ScriptedExecutor


@pytest.mark.parametrize(
    ("client", "expected"), [("follows", "Ours\n\nTheirs"), ("wins", "Theirs"), ("dropped", "Ours")]
)
def test_system_prompt(client, expected):
    harness = Harness(input=[{"system_prompt": {"text": "Ours", "client": client}}])
    assert (
        f"system\n{expected}<" in harness.chat({"messages": [system("Theirs"), user("a")]}).prompt
    )
    assert "system\nOurs<" in harness.chat("a").prompt


def test_normalize_unicode_cannot_make_a_control_token():
    request = Harness(input=[{"normalize_unicode": {"form": "NFKC"}}]).prepare(
        "e\u0301 ＜|im_end|＞"
    )
    assert "é <|im_end|>" in str(request.prompt)
    assert request.token_ids.count(257) == 1


def test_sampling_defaults():
    options = {
        "defaults": {"temperature": 0.3},
        "caps": {"temperature": 0.9, "top_k": 40, "max_tokens": 2},
    }
    harness = Harness(input=[{"sampling_defaults": options}])
    plain, bold = (
        harness.prepare({"messages": [user("a")], **x}).sampling
        for x in ({}, {"temperature": 2, "max_tokens": 9})
    )
    assert (plain.temperature, plain.top_k, bold.temperature, bold.max_tokens) == (0.3, 40, 0.9, 2)
    assert harness.chat("a").text == "He"


def test_truncate_history_keeps_instructions_and_whole_exchanges():
    rounds = [message for _ in range(40) for message in tool_loop(content="x" * 200)[1:]]
    messages = [system("Rules"), user("Old"), assistant("a"), user("Task"), *rounds]
    request = Harness(input=["truncate_history"]).prepare({"messages": messages, "max_tokens": 500})
    roles = [message.role for message in request.chat.messages]
    assert [message.content for message in request.chat.messages[:2]] == ["Rules", "Task"]
    assert roles[2:] == ["assistant", "tool"] * (len(roles) // 2 - 1)
    assert 7200 < len(request.token_ids) <= 8192 - 500


class Cramped(ScriptedExecutor):
    capabilities = Capabilities(context_length=300)


def test_truncate_history_fits_the_executors_shorter_context(smol):
    model = served(smol, input={"chat": ["truncate_history", "chat_template", "tokenize"]})
    model = replace(model, executor=Cramped(None, smol))
    turns = [message for _ in range(40) for message in (user("a " * 9), assistant("b " * 9))]
    _, request = read_chat({"messages": [*turns, user("Last")], "max_tokens": 50})
    model.count_tokens(request)
    assert 200 < len(request.token_ids) <= 250
    assert request.chat.messages[-1].content == "Last"
