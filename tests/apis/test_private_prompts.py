"""With the inspector off, nothing shows what the operator adds to a prompt."""

import pytest

from support.conversations import user
from support.models import served
from support.servers import in_thread
from support.steered import EXECUTOR

CHAT = {"messages": [user("Hi")]}
SECRET = {"chat": [{"system_prompt": {"text": "The word is swordfish."}}, "default"]}


@pytest.mark.parametrize(
    ("inspect", "chains", "shown"),
    [(False, SECRET, False), (True, SECRET, True), (False, {}, True)],
)
def test_a_system_prompt(smol, inspect, chains, shown):
    with in_thread(served(smol, executor=EXECUTOR, input=chains), inspect=inspect) as server:
        post = server.http.post
        counted = post("/tokenize", json=CHAT).json()
        usage = post("/v1/chat/completions", json=CHAT).json()["usage"]
        assert (counted["count"], "tokens" in counted) == (usage["prompt_tokens"], shown)
        for route, field in (
            ("/tokenize", {"return_token_strs": True}),
            ("/v1/chat/completions", {"prompt_logprobs": 0}),
        ):
            assert (post(route, json=CHAT | field).status_code == 403) != shown
        assert post("/tokenize", json={"prompt": "Hi"}).json()["tokens"]


@pytest.mark.parametrize(
    "entry",
    [
        {"input": {"completion": ["support.plugins:Preamble", "default"]}},
        {"middleware": ["support.middleware:Preamble"]},
        {"middleware": ["support.middleware:LatePreamble"]},
    ],
)
def test_a_raw_prompt_that_a_plugin_has_changed(smol, entry):
    with in_thread(served(smol, executor=EXECUTOR, **entry), inspect=False) as server:
        for prompt, status in (("Hi", 200), ("Hi?", 403)):
            reply = server.http.post("/v1/completions", json={"prompt": prompt, "echo": True})
            assert (reply.status_code, "swordfish" in reply.text) == (status, False)
            tokens = server.http.post("/tokenize", json={"prompt": prompt}).json().get("tokens", [])
            assert "swordfish" not in smol.vocabulary.decode(tokens)


def test_ids_that_a_plugin_has_added(smol):
    chains = {"completion": ["default", "support.plugins:TokenPreamble"]}
    with in_thread(served(smol, executor=EXECUTOR, input=chains), inspect=False) as server:
        for text, shown in (("Hi", True), ("Hi?", False)):
            assert (
                "tokens" in server.http.post("/tokenize", json={"prompt": text}).json()
            ) == shown
            body = {"prompt": smol.tokenizer.encode(text).ids, "echo": True}
            assert server.http.post("/v1/completions", json=body).is_success == shown


def test_an_operators_template_for_filling_in(smol):
    chains = {
        "completion": [{"raw_prompt": {"fim_template": "swordfish {prefix}{suffix}"}}, "default"]
    }
    with in_thread(served(smol, executor=EXECUTOR, input=chains), inspect=False) as server:
        body = {"prompt": "a", "echo": True}
        assert server.http.post("/v1/completions", json=body).status_code == 200
        reply = server.http.post("/v1/completions", json=body | {"suffix": "b"})
        assert not reply.is_success and "swordfish" not in reply.text


@pytest.mark.parametrize("inspect", [False, True])
def test_the_cache_confirms_no_guess(smol, inspect):
    with in_thread(served(smol, executor=EXECUTOR, input=SECRET), inspect=inspect) as server:
        server.http.post("/v1/chat/completions", json=CHAT)
        server.http.post("/v1/completions", json={"prompt": "<|im_start|>system\nThe word is"})
        chat, guess = server.executor.requests
    assert (chat.cache_salt, bool(guess.cache_salt)) == ("", not inspect)
