"""The real command and a real model, through the openai SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from support.conversations import system, user
from support.engines import load_reference, reference_logprobs
from support.models import SMOL
from support.servers import wait_for

QUESTION = [user("What is the capital of France?")]


def chat(real, messages=QUESTION, extra=None, **fields):
    fields = {"max_tokens": 12, "temperature": 0} | fields
    return real.client.chat.completions.create(
        model=SMOL, messages=messages, extra_body=extra, **fields
    )


def complete(real, prompt="1, 2, 3,", extra=None, **fields):
    fields = {"max_tokens": 6, "temperature": 0} | fields
    return real.client.completions.create(model=SMOL, prompt=prompt, extra_body=extra, **fields)


@pytest.fixture(scope="module")
def reference(real, smol):
    return AutoTokenizer.from_pretrained(smol.folder), load_reference(smol.folder)


def test_the_start_up_message(real):
    assert "%|" not in real.log  # Away from a terminal it is JSON, and has no progress bars.
    assert f"curl {real.url}/v1/chat/completions" in real.log


def test_a_chat_is_what_transformers_generates(real, reference):
    tokenizer, model = reference
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    expected = model.generate(torch.tensor([ids]), max_new_tokens=30, do_sample=False)[
        0, len(ids) :
    ]
    reply = chat(real, max_tokens=30)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    assert reply.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply.choices[0].finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(expected))


def test_a_stream_is_the_whole_reply_in_pieces(real):
    fields = {"n": 2, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = chat(real, [user("Invent a word.")], **fields)
    chunks = list(
        chat(
            real,
            [user("Invent a word.")],
            stream=True,
            stream_options={"include_usage": True},
            **fields,
        )
    )
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert [c.delta.role for c in own if c.delta.role] == ["assistant"]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own if c.finish_reason] == [choice.finish_reason]
        entries = [entry for c in own if c.logprobs for entry in c.logprobs.content]
        assert entries == choice.logprobs.content
        assert b"".join(bytes(e.bytes) for e in entries).decode() == choice.message.content
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_second_turn_reuses_the_first(real):
    opening = [system("Answer in as few words as you can. " * 8), *QUESTION]
    first = chat(real, opening)
    second = chat(real, [*opening, first.choices[0].message, user("And of Spain?")])
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16


def test_every_form_of_prompt(real, reference):
    texts = ["1, 2, 3,", "a, b, c,"]
    ids = [reference[0].encode(text) for text in texts]
    expected = [complete(real, text).choices[0].text for text in texts]
    assert complete(real, ids[0]).choices[0].text == expected[0]
    for prompts in (texts, ids):
        reply = complete(real, prompts, n=2)
        Completion.model_validate(reply.to_dict(), strict=True)
        assert [(c.index, c.text) for c in reply.choices] == list(
            enumerate(e for e in expected for _ in "12")
        )
        assert reply.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(real, reference, max_tokens):
    tokenizer, model = reference
    prompt = "The café is on the left bank of the river, next to the old bridge and a"
    complete(real, prompt)  # A cached prompt must be scored all the same.
    (choice,) = complete(real, prompt, echo=True, logprobs=1, max_tokens=max_tokens).choices
    scores, ids = choice.logprobs, tokenizer.encode(choice.text)
    assert choice.text.startswith(prompt)
    assert len(scores.tokens) == len(tokenizer.encode(prompt)) + max_tokens
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    expected = reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
    assert scores.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=0.05)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert choice.text.startswith(token, offset)
    chunks = complete(real, prompt, echo=True, logprobs=1, max_tokens=max_tokens, stream=True)
    assert [at for c in chunks for at in c.choices[0].logprobs.text_offset] == scores.text_offset


def test_prompt_logprobs_in_vllms_shape(real, reference):
    places = complete(real, "1, 2, 3,", {"prompt_logprobs": 1}).choices[0].prompt_logprobs
    ids = reference[0].encode("1, 2, 3,")
    assert places[0] is None
    assert all(str(i) in place for i, place in zip(ids[1:], places[1:], strict=True))
    assert places[-1][str(ids[-1])]["rank"] == 1
    reply = chat(real, extra={"prompt_logprobs": 0})
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens


def test_the_ways_to_stop(real, reference):
    def text(extra=None, **fields):
        (choice,) = complete(real, extra=extra, **fields).choices
        return choice.text, choice.finish_reason

    five = {"stop_token_ids": reference[0].encode("5")}
    assert text() == (" 4, 5,", "length")
    assert text(stop=", 5") == (" 4", "stop")
    assert text(five) == (" 4, ", "stop")
    for keep in ("no_stop_trim", "include_stop_str_in_output"):
        assert text({keep: True}, stop=[", 5"]) == text(five | {keep: True}) == (" 4, 5", "stop")


def test_going_past_the_end_token(real):
    assert chat(real, max_tokens=30).usage.completion_tokens < 20
    assert chat(real, max_tokens=30, extra={"min_tokens": 20}).usage.completion_tokens >= 20
    for skip in (True, False):
        reply = chat(
            real, max_completion_tokens=20, extra={"ignore_eos": True, "skip_special_tokens": skip}
        )
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (20, "length")
        assert ("<|im_end|>" in reply.choices[0].message.content) != skip


def test_logit_bias_and_rid(real, reference):
    reply = complete(real, extra={"rid": "mine"}, logit_bias={reference[0].encode("z")[0]: 100})
    assert (reply.id, reply.choices[0].text) == ("mine", "zzzzzz")


def test_bad_requests_do_not_harm_good_ones(real):
    def ask(index):
        if index % 2:
            with pytest.raises(openai.BadRequestError):
                complete(real, [10**6])
            return None
        return chat(real, extra={"rid": "the same"}).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, range(16))) == {None, chat(real).choices[0].message.content}


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_stops_the_engine(real, stream):
    (engine,) = psutil.Process(real.process.pid).children()
    body = {"messages": QUESTION, "ignore_eos": True, "stream": stream, "n": 2}
    if stream:
        with real.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert next(response.iter_lines()).startswith("data: ")
    else:
        with pytest.raises(Exception, match="timed out"):
            real.http.post("/v1/chat/completions", json=body, timeout=0.5)
    # Left running, the 8,000 tokens would take minutes.
    wait_for(lambda: engine.cpu_percent(0.3) < 10, seconds=15)


def test_models_health_and_tokens(real, reference):
    assert [model.id for model in real.client.models.list()] == [SMOL]
    assert real.client.models.retrieve(SMOL).max_model_len == 8192
    assert real.http.get("/health").status_code == 200
    tokens = real.http.post("/tokenize", json={"prompt": "héllo 😀"}).json()["tokens"]
    assert tokens == reference[0].encode("héllo 😀")
    assert real.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "héllo 😀"
    counted = real.http.post("/tokenize", content=json.dumps({"messages": QUESTION})).json()
    assert counted["count"] == chat(real).usage.prompt_tokens


def test_resident_memory(real, smol):
    parent = psutil.Process(real.process.pid)
    resident = sum(
        process.memory_info().rss for process in (parent, *parent.children(recursive=True))
    )
    assert resident < (smol.folder / "model.safetensors").stat().st_size + 1.2 * 2**30
