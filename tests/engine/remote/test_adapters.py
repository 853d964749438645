"""The vLLM and SGLang executors, against stand-ins."""

import base64
import io
import json
import math

import PIL.Image
import psutil
import pytest
import xgrammar
from aiohttp import web

from support.batches import line, retrieve, submit
from support.conversations import TIDE, user
from support.models import THINKING_TEMPLATE, seeing, served, started, variant
from support.pictures import noise, part
from support.responses import respond
from support.servers import in_thread, wait_for
from support.upstreams import BREAK, CONTEXT, END, HANG, KEY, IncrementalSglang, Sglang, Vllm
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.executor import GenerationRequest

every_engine = pytest.mark.parametrize("pair", [Vllm, Sglang, IncrementalSglang], indirect=True)


@pytest.fixture(scope="module")
def pair(request, smol):
    model = variant(smol, THINKING_TEMPLATE)
    with (
        getattr(request, "param", Vllm)(model) as upstream,
        in_thread(served(model, name="m", executor=upstream.executor), start=True) as server,
    ):
        yield upstream, server


@pytest.fixture
def upstream(pair):
    pair[0].reset()
    wait_for(lambda: pair[1].executor.healthy)
    pair[0].reset()
    return pair[0]


@pytest.fixture
def server(pair, upstream):
    return pair[1]


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": [user("Hi")]} | fields)


def content(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def fault(reply):
    return reply.status_code, reply.json()["error"]["message"]


def frames(reply):
    return [json.loads(x[6:]) for x in reply.text.split("\n\n") if x.startswith("data: {")]


@every_engine
@pytest.mark.parametrize(("tokens", "size"), [(1, None), (3, None), (5, 61)])
def test_text_and_usage_do_not_depend_on_how_a_stream_is_cut(upstream, server, tokens, size):
    upstream.script = [text := "Tide 🌊 帆 up"]
    upstream.tokens_per_frame, upstream.bytes_per_write = tokens, size
    reply = chat(server)
    usage = reply.json()["usage"]
    assert (content(reply), usage["prompt_tokens_details"]["cached_tokens"]) == (text, 2)
    assert usage["completion_tokens"] == len(upstream.encode(text)) + 1
    assert chat(server, max_tokens=2).json()["choices"][0]["finish_reason"] == "length"
    assert len(upstream.peers) == 1  # The connection was reused.


@every_engine
def test_every_sampling_value_is_sent(upstream, server):
    given = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.25, "logit_bias": {"5": 3}}
    given |= {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -1}
    for fields in ({}, given | {"seed": -1, "min_tokens": 1, "max_tokens": 9}, {"top_p": 0}):
        content(chat(server, **fields))
    plain, chosen, narrow = (body["sampling_params"] for body in upstream.bodies)
    assert [plain[name] for name in given] == [1, 1, -1, 0, None, 1, 0, 0]
    assert chosen.items() >= (given | {upstream.limit: 9, "stop_token_ids": [2]}).items()
    seed, least = (
        ("seed", "min_tokens") if "seed" in chosen else ("sampling_seed", "min_new_tokens")
    )
    assert 0 <= chosen[seed] < 2**63 and chosen[least] == 1 and narrow["top_p"] > 0
    prompt = upstream.bodies[0].get("token_ids") or upstream.bodies[0]["input_ids"]
    assert len(prompt) + plain[upstream.limit] == CONTEXT - 9 * (upstream.kind == "sglang")


@pytest.mark.parametrize("pair", [Sglang], indirect=True)
def test_what_is_peculiar_to_sglang(upstream, server):
    def frame(count, finish=None):  # Its list of ids is shared, and may have grown since the count.
        return {
            "output_ids": ids,
            "meta_info": {"completion_tokens": count, "finish_reason": finish},
        }

    ids = upstream.encode("one two three")
    upstream.script = [frame(1), frame(2), frame(3, {"type": "length"}), END]
    assert content(chat(server)) == "one two three"
    assert chat(server, repetition_penalty=3).json()["error"]["param"] == "repetition_penalty"
    body = server.executor.body(GenerationRequest(token_ids=(1,), max_tokens=1), "a tag")
    assert body["sampling_params"]["structural_tag"] == "a tag"


@every_engine
def test_stop_tokens_hold_when_the_end_token_is_ignored(upstream, server):
    upstream.script = ["a", 2, "b", 500, "c", HANG]
    assert content(chat(server, ignore_eos=True, stop_token_ids=[500])) == "ab"
    assert upstream.bodies[0]["sampling_params"]["ignore_eos"] is True


@every_engine
def test_a_long_prompts_logprobs(upstream, server, monkeypatch):
    monkeypatch.setattr("tokenlane.engine.remote.stream._LONG_FRAME_BYTES", -1)
    body = {"prompt": "a b c", "echo": True, "logprobs": 1, "max_tokens": 0}
    (echoed,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert echoed["logprobs"]["token_logprobs"] == [None, -9, -9]


@every_engine
def test_logprobs_of_the_reply_the_prompt_and_labels(upstream, server):
    upstream.script, upstream.tokens_per_frame = ["one two three"], 2
    entries = chat(server, logprobs=True, top_logprobs=2).json()["choices"][0]["logprobs"]
    assert [
        (x["token"], x["logprob"], [y["logprob"] for y in x["top_logprobs"]])
        for x in entries["content"]
    ] == [(word, -9, [-1, -2]) for word in ("one", " two", " three")]
    body = {"prompt": "a b c", "echo": True, "logprobs": 1, "max_tokens": 0}
    (echoed,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert (echoed["text"], echoed["logprobs"]["token_logprobs"]) == ("a b c", [None, -9, -9])
    body = {"query": "a", "items": ["b"], "label_token_ids": [300, 200]}
    (scores,) = server.http.post("/v1/score", json=body).json()["scores"]
    assert scores == pytest.approx([math.exp(-3), math.exp(-2)])


@every_engine
def test_a_stop_string_and_a_hang_up_abort(upstream, server):
    upstream.script = ["one two three", HANG]
    assert content(chat(server, stop=" two")) == "one"
    wait_for(lambda: upstream.aborts == 1)
    with server.client.completions.create(model="m", prompt="a", stream=True, n=2) as stream:
        next(stream)
        wait_for(lambda: len(upstream.bodies) == 3)
    wait_for(lambda: upstream.aborts == 3)


@every_engine
def test_failures_before_the_first_token_get_a_status(upstream, server):
    upstream.script = [upstream.error(400, f"No good, {KEY}.")]
    assert fault(chat(server, stream=True)) == (
        400,
        "The engine refused the request: No good, ***.",
    )
    assert len(upstream.bodies) == 1
    for status, body, expected in (
        (400, {"error": "a text"}, (400, "a text")),
        (400, {"error": {"message": "an object"}}, (400, "an object")),
        (400, {"object": "error", "message": "a bare one"}, (400, "a bare one")),
        (429, {"detail": "full"}, (429, "full")),
        (500, {"error": {"message": "oh", "code": 500}}, (502, "oh")),
        (200, ["no frame"], (502, "cannot be read")),
    ):
        upstream.earlier = [web.json_response(body, status=status) for _ in range(3)]
        found, message = fault(chat(server, stream=True))
        assert found == expected[0] and expected[1] in message


@every_engine
@pytest.mark.parametrize("ending", ["error", "broke off", "without a finish reason"])
def test_failures_after_it_reach_the_client_and_are_not_retried(upstream, server, ending):
    items = {"error": [upstream.error(500, "an error"), END], "broke off": [BREAK]}
    upstream.script = ["one two", *items.get(ending, [END])]
    *chunks, last = frames(chat(server, stream=True))
    assert "".join(x["choices"][0]["delta"].get("content") or "" for x in chunks) == "one two"
    assert ending in last["error"]["message"] and last["error"]["code"] == "engine_error"
    assert (chat(server).status_code, len(upstream.bodies)) == (502, 2)


def test_attempts_before_the_first_token_are_repeated_twice(upstream, server):
    upstream.earlier = [[BREAK], web.Response(status=503)]
    assert (content(chat(server)), len(upstream.bodies)) == ("Hello.", 3)
    upstream.script = [END]
    assert (chat(server).status_code, len(upstream.bodies)) == (502, 6)


def test_a_queued_choice_holds_up_no_other(upstream, server):
    upstream.script, upstream.seeded = [HANG], {7: ["one", HANG]}
    with server.client.completions.create(
        model="m", prompt="a", stream=True, n=2, seed=7
    ) as stream:
        assert next(stream).choices[0].text == "one"
        wait_for(lambda: len(upstream.bodies) == 2)
    wait_for(lambda: upstream.aborts == 2)


def test_background_responses_do_not_wait_in_the_engines_queue(upstream, server):
    upstream.earlier = [[HANG], [upstream.error(400, "no")]]
    queued = respond(server, input="a", background=True)
    wait_for(lambda: upstream.bodies)
    refused = respond(server, input="a", background=True)
    wait_for(lambda: server.client.responses.retrieve(refused["id"]).status == "failed")
    assert server.client.responses.cancel(queued["id"]).status == "cancelled"
    wait_for(lambda: upstream.aborts == 1)


@pytest.mark.parametrize(
    "pair", [Vllm, pytest.param(Sglang, marks=pytest.mark.slow)], indirect=True
)
def test_one_structural_tag_covers_reasoning_and_calls(upstream, server):
    call = '<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "Osk"}}\n</tool_call>'
    upstream.script = [f"<think>Hm.</think>{call}"]
    message = chat(server, tools=[TIDE], tool_choice="required").json()["choices"][0]["message"]
    assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == (
        "Hm.",
        "lookup_tide",
    )
    sampling = upstream.bodies[0]["sampling_params"]
    tag = sampling.get("structured_outputs", sampling)["structural_tag"]
    assert upstream.bodies[0].get("reasoning_ended", False) == (upstream.kind == "vllm")
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(["a"])).compile_structural_tag(tag)
    for text, allowed in ((upstream.script[0], True), (call, True), ("<think></think>No", False)):
        assert xgrammar.GrammarMatcher(compiled).accept_string(text) == allowed
    upstream.script = ["Not JSON."]  # as from an engine that ignores grammars
    assert chat(server, response_format={"type": "json_object"}).status_code == 422
    status, cause = fault(chat(server, structured_outputs={"grammar": "root ::= root"}))
    assert (status, len(upstream.bodies)) == (400, 2) and "can never end" in cause


@pytest.mark.slow
def test_a_translator_that_died_is_replaced(upstream, server):
    upstream.script = ["a"]
    assert content(chat(server, structured_outputs={"choice": ["a", "b"]})) == "a"
    translators = [x for x in psutil.Process().children() if "translating" in str(x.cmdline())]
    translators[-1].kill()
    wait_for(lambda: not translators[-1].is_running())
    assert content(chat(server, structured_outputs={"choice": ["a", "c"]})) == "a"


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_images_travel_as_our_pixels_and_count_in_usage(smol, kind):
    model, picture = seeing(smol), noise(1)
    with (
        kind(model) as upstream,
        in_thread(served(model, executor=upstream.executor), start=True) as server,
    ):
        usage = chat(server, messages=[user([part(picture)])]).json()["usage"]
    body = upstream.bodies[-1]
    (url,) = body.get("image_data") or [x["url"] for x in body["content_parts"]]
    sent = PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    ids = body.get("token_ids") or body["input_ids"]
    assert (sent.tobytes(), ids.count(model.image_token_id)) == (picture.tobytes(), 1)
    assert usage["prompt_tokens"] == len(ids) + 100
    assert body["sampling_params"].get("max_new_tokens") is None


def test_a_salt_is_passed_on_or_turns_the_cache_off(smol):
    def body(kind, salt):
        executor = served(smol, executor={"kind": kind, "url": "http://127.0.0.1:1"}).executor
        return executor.body(GenerationRequest(token_ids=(1,), max_tokens=1, cache_salt=salt), None)

    for kind in ("vllm", "sglang"):
        assert "cache_salt" not in body(kind, "")
        assert body(kind, "a/b")["cache_salt"] != body(kind, "a/c")["cache_salt"]
        assert body(kind, "a/b" * 99)["cache_salt"].isalnum()
    assert [body("llamacpp", salt)["cache_prompt"] for salt in ("", "a")] == [True, False]


def test_an_engine_is_awaited_lost_and_found_again(smol, caplog):
    def health():
        return server.http.get("/health").status_code

    upstream = Vllm(smol)
    options = upstream.executor | {"first_token_timeout": 0.5, "token_timeout": 0.5}
    with in_thread(served(smol, executor=options), start=True) as server:
        assert (health(), chat(server).status_code) == (503, 503)
        assert "Waiting for vLLM" in server.executor.notes()[0]
        with upstream:
            wait_for(lambda: health() == 200)
            upstream.script = [HANG]  # Its own health route stays green.
            upstream.earlier = [["one", HANG]]
            assert (chat(server).status_code, health()) == (504, 503)
            wait_for(lambda: upstream.aborts == 2)  # the request, and a trial that hung too
            assert health() == 503
            upstream.reset()
            wait_for(lambda: health() == 200)
            assert content(chat(server)) == "Hello."
        assert (chat(server).status_code, health()) == (503, 503)
        upstream.encode = lambda text: [7, 8, 9]
        with upstream:
            wait_for(lambda: "its tokenizer is not" in fault(chat(server))[1])
            assert health() == 503
    assert "cannot serve" in caplog.text and KEY not in caplog.text


def test_an_engine_that_does_not_fit_is_refused_at_start(upstream, smol):
    def refusal(**options):
        with pytest.raises(ConfigError) as caught:
            started(smol, **upstream.executor | options)
        return str(caught.value)

    def by_character(text):
        pieces = text.replace("<|im", "\0<|im").split("\0")
        return [i for piece in (*pieces[0], *pieces[1:]) for i in encode(piece)]

    assert "refuses the `api_key`" in (message := refusal(api_key="wrong-secret"))
    assert "wrong-secret" not in message and "needs an `api_key`" in refusal(api_key=None)
    assert "POST /generate gives 404" in refusal(kind="sglang")
    upstream.earlier = [web.json_response(upstream.error(403, "Disabled."), status=403)]
    assert "--enable-scale-out" in refusal()
    encode, upstream.encode = upstream.encode, by_character
    assert started(smol, **upstream.executor | {"url": upstream.executor["url"] + "/v1/"})
    upstream.encode = lambda text: [i + 1 for i in encode(text)]
    assert "its tokenizer is not that of" in refusal()
    upstream.encode = lambda text: [i for character in text for i in encode(character)]
    assert "does not know `<|im_start|>`" in refusal()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`url`"),
        ({"url": "localhost:8000"}, "must look like"),
        ({"url": "http://host:port"}, "must look like"),
        ({"url": "http://me:secret@host"}, "no password"),
        ({"url": "http://host", "api_key": "secret\nmore"}, "on one line"),
        ({"url": "http://host", "token_timeout": 0}, "`token_timeout`"),
    ],
)
def test_bad_options(smol, options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        served(smol, executor={"kind": "vllm", **options})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("pair", [Vllm, Sglang], indirect=True)
def test_only_sglang_takes_sessions_and_bootstrap_fields(upstream, server):
    fields = {"session_params": {"id": "s"}, "bootstrap_host": "h", "bootstrap_port": 1}
    reply = chat(server, **fields, bootstrap_room=2**63 - 1)
    if upstream.kind != "sglang":
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "session_params")
        return
    assert (fields | {"bootstrap_room": 2**63 - 1}).items() <= upstream.bodies.pop().items()
    body = {"prompt": ["a", "b"], "bootstrap_room": 7, "bootstrap_host": ["x", "y"]}
    assert server.http.post("/v1/completions", json=body).status_code == 200
    sent = sorted((x["bootstrap_room"], x["bootstrap_host"]) for x in upstream.bodies)
    assert sent == [(7, "x"), (8, "y")]
    assert "`n` must be 1" in fault(chat(server, **fields, n=2))[1]


def test_a_batchs_lines_leave_the_engines_queue_for_a_live_request(upstream, server):
    upstream.script = [HANG]
    batch = submit(server, [line(str(number)) for number in range(6)])
    wait_for(lambda: len(upstream.bodies) == 6)
    upstream.script = ["Hello."]
    assert content(chat(server)) == "Hello."
    wait_for(lambda: retrieve(server, batch).request_counts.completed == 5)
    assert (upstream.aborts, len(upstream.bodies)) == (5, 12)
    server.client.batches.cancel(batch.id)
    wait_for(lambda: upstream.aborts == 6)
