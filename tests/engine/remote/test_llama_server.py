"""The llama.cpp executor, against a real llama-server."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from tokenizers import Tokenizer

from support.conversations import assistant, tool, user
from support.models import served, started, variant
from support.responses import respond, text_of
from support.servers import in_thread, wait_for
from tokenlane.pipeline.errors import ConfigError

ENDLESS = {"prompt": "Once", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d$"},
        "tides": {"type": "array", "items": {"enum": ["low", "höch"]}, "maxItems": 2},
        "depth": {"type": "integer", "minimum": 3, "maximum": 40},
    },
    "required": ["city", "code", "tides", "depth"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(smol, llama):
    with in_thread(served(smol, name="m", executor=llama.executor), start=True) as running:
        yield running


def complete(server, **fields):
    return server.client.completions.create(model="m", **{"temperature": 0} | fields)


def chat(server, question, **fields):
    return server.client.chat.completions.create(
        model="m", messages=[user(question)], **{"temperature": 0} | fields
    )


@pytest.mark.parametrize("prompt", ["The tide rises because", "🌊🌊🌊"])
def test_greedy_text_is_the_engines_own(server, llama, smol, prompt):
    body = {"prompt": smol.tokenizer.encode(prompt).ids, "n_predict": 12, "temperature": 0}
    direct = llama.http.post("/completion", json=body | {"return_tokens": True}).json()
    assert prompt.isascii() or "🌊" in direct["content"]
    whole = complete(server, prompt=prompt, max_tokens=12)
    assert whole.choices[0].text == direct["content"] == smol.vocabulary.decode(direct["tokens"])
    assert whole.usage.completion_tokens == 12 and whole.usage.prompt_tokens_details.cached_tokens
    chunks = complete(server, prompt=prompt, max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == direct["content"]


def test_a_reply_that_ends_inside_a_character_counts_its_tokens(server):
    cut = complete(server, prompt="a🦩 a🦩 a🦩 a🦩 a", max_tokens=2, logprobs=1)
    assert (cut.choices[0].text, cut.usage.completion_tokens) == ("\ufffd", 2)


def test_sampling_values_stop_tokens_and_logprobs(server, smol):
    def said(**fields):
        return complete(server, prompt="One, two,", **{"max_tokens": 3} | fields).choices[0]

    greedy = said(logprobs=2)
    assert "".join(greedy.logprobs.tokens) == greedy.text
    assert greedy.logprobs.token_logprobs == [max(x.values()) for x in greedy.logprobs.top_logprobs]
    assert said(temperature=2, top_p=0).text == greedy.text
    drawn = [said(temperature=2, seed=seed).text for seed in (-1, -1, 5)]
    assert drawn[0] == drawn[1] != drawn[2]
    (comma,) = smol.tokenizer.encode(",").ids
    assert said(logit_bias={comma: 100}).text == ",,,"
    stopped = said(extra_body={"stop_token_ids": [comma]})
    assert (stopped.text, stopped.finish_reason) == (greedy.text.partition(",")[0], "stop")


def test_a_schema_and_other_grammars(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    (choice,) = complete(
        server, prompt="On one line:", max_tokens=200, extra_body={"response_format": wanted}
    ).choices
    jsonschema.validate(json.loads(choice.text), SCHEMA)
    for given, expected in (
        ({"choice": ['🦩 "]^-\\']}, ['🦩 "]^-\\']),
        ({"grammar": 'root ::= root "!" | "Qz"'}, ["Qz", "Qz!"]),
    ):
        reply = complete(
            server, prompt="Hi", max_tokens=20, extra_body={"structured_outputs": given}
        )
        assert reply.choices[0].text in expected


def test_a_required_call_and_a_free_choice(server):
    tide = tool("tide", harbor={"enum": ["Osk", "Brest"]})
    (choice,) = chat(
        server, "Tide?", tools=[tide], tool_choice="required", parallel_tool_calls=False
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "tide")
    assert json.loads(call.function.arguments)["harbor"] in ("Osk", "Brest")
    assert chat(server, "Say hello.", tools=[tide], max_tokens=4).choices[0].message.content


def test_a_responses_chain(server):
    settings = {"temperature": 0, "max_output_tokens": 6}
    first = respond(server, input="I am Zelda.", **settings)
    second = respond(
        server, input="Who am I?", previous_response_id=first["id"], stream=True, **settings
    )
    history = [user("I am Zelda."), assistant(text_of(first)), user("Who am I?")]
    same = server.client.chat.completions.create(
        model="m", messages=history, temperature=0, max_tokens=6
    )
    assert text_of(second) == same.choices[0].message.content
    assert second["usage"]["input_tokens"] == same.usage.prompt_tokens
    assert (
        second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"min_tokens": 2}, "min_tokens"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"ignore_eos": True, "structured_outputs": {"regex": "a"}}, "ignore_eos"),
        ({"structured_outputs": {"regex": "(a*)*b"}}, "structured_outputs"),
        ({"max_tokens": 3000}, "prompt"),  # The engine's context is shorter than the model's.
    ],
)
def test_what_it_cannot_do_is_named(server, fields, param):
    reply = server.http.post("/v1/completions", json={"prompt": "a", **fields})
    assert reply.status_code == 400 and reply.json()["error"]["param"].startswith(param)


def test_a_hang_up_and_a_stop_string_free_the_slot(server, llama):
    def generated():
        wait_for(lambda: not llama.is_busy())
        slots = llama.http.get("/slots").json()
        return max(x["next_token"][0]["n_decoded"] for x in slots if "next_token" in x)

    with complete(server, stream=True, **ENDLESS) as stream:
        next(stream)
        assert llama.is_busy()
    assert generated() < 1000
    assert complete(server, stop=" ", **ENDLESS).choices[0].finish_reason == "stop"
    assert generated() < 1000


def test_it_is_killed_mid_stream_and_comes_back(server, llama):
    with ThreadPoolExecutor() as pool, complete(server, stream=True, **ENDLESS) as stream:
        whole = pool.submit(complete, server, **ENDLESS)
        wait_for(lambda: all(x["is_processing"] for x in llama.http.get("/slots").json()))
        llama.kill()
        try:
            with pytest.raises(openai.APIError, match="broke off"):
                list(stream)
            assert whole.exception().status_code in (502, 503)
            wait_for(lambda: server.http.get("/health").status_code == 503)
            refused = server.http.post("/v1/completions", json={"prompt": "a"})
            assert (refused.status_code, refused.json()["error"]["type"]) == (503, "server_error")
        finally:
            llama.start()
    wait_for(lambda: server.http.get("/health").status_code == 200)
    assert complete(server, prompt="One, two,", max_tokens=1).choices[0].text == " three"


def test_another_tokenizer_is_refused(smol, llama):
    described = json.loads(smol.tokenizer.to_str())
    ids = described["model"]["vocab"]
    ids["The"], ids["the"] = ids["the"], ids["The"]
    other = variant(smol, tokenizer=Tokenizer.from_str(json.dumps(described)))
    with pytest.raises(ConfigError, match="its tokenizer is not that of"):
        started(other, **llama.executor)
