"""Each limit refuses by name, and lets through what users really send."""

import json
import random
import select
import socket
from contextlib import ExitStack

import pytest

from support.conversations import tool, user
from support.models import prepare, served, variant
from support.servers import in_thread, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane import RequestError
from tokenlane.apis.http.limits import Limits

CHAT, RAW, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = {"messages": [user("Hi")]}
TIGHT = {"body_size": "1MiB", "json_depth": 8, "json_values": 500, "messages": 3, "tools": 2}
TIGHT |= {"n": 2, "stop_strings": 2, "stop_length": 5, "logprobs": 3, "batch_inputs": 4}
TIGHT |= {"listed_tokens": 6, "schema_size": 26}
TIGHT |= {"counted_tokens": 100, "queue": 3, "send_seconds": 1, "read_seconds": 0.3}


@pytest.fixture(scope="module")
def tight_server(smol):
    with in_thread(served(smol, executor=EXECUTOR), limits=TIGHT, keep_alive_seconds=0.1) as server:
        yield server


@pytest.fixture
def tight(tight_server):
    tight_server.executor.reset()
    return tight_server


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=20)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def functions(count):
    return [{"type": "function", "name": f"f{i}"} for i in range(count)]


@pytest.mark.parametrize(
    ("limit", "route", "most", "body"),
    [
        ("json_depth", CHAT, 7, lambda n: HI | {"x": nested(n)}),
        ("json_values", RAW, 499, lambda n: {"prompt": [5] * n}),
        ("messages", CHAT, 3, lambda n: {"messages": [user("a")] * n}),
        ("messages", RESPONSES, 3, lambda n: {"input": [user("a")] * n}),
        ("tools", CHAT, 2, lambda n: HI | {"tools": [tool(f"f{i}") for i in range(n)]}),
        (
            "tools",
            RESPONSES,
            2,
            lambda n: {
                "input": "a",
                "tools": [{"type": "namespace", "name": "s", "tools": functions(n)}],
            },
        ),
        ("fields", CHAT, 255, lambda n: HI | dict.fromkeys(map(str, range(n)), 1)),
        ("listed_tokens", CHAT, 3, lambda n: HI | {"n": 2, "stop_token_ids": [9] * n}),
        ("schema_size", CHAT, 23, lambda n: HI | {"guided_regex": "." * n + "*", "max_tokens": 1}),
        ("n", CHAT, 2, lambda n: HI | {"n": n}),
        ("stop_strings", CHAT, 2, lambda n: HI | {"stop": ["a"] * n}),
        ("stop_length", RAW, 5, lambda n: {"prompt": "a", "stop": "a" * n}),
        ("logprobs", CHAT, 3, lambda n: HI | {"logprobs": True, "top_logprobs": n}),
        ("logprobs", RAW, 3, lambda n: {"prompt": "a", "logprobs": n}),
        ("batch_inputs", RAW, 2, lambda n: {"prompt": ["a"] * n, "n": 2}),
        ("body_size", CHAT, (1 << 20) - 100, lambda n: HI | {"x": "a" * (n + n % 2 * 200)}),
    ],
)
def test_up_to_a_limit_and_past_it(tight, limit, route, most, body):
    assert tight.http.post(route, json=body(most)).status_code == 200
    refused = tight.http.post(route, json=body(most + 1))
    assert refused.status_code == (413 if limit == "body_size" else 400)
    assert f"`limits.{limit}`" in refused.json()["error"]["message"]


def test_a_chunked_body_is_limited_too(tight):
    assert tight.http.post(CHAT, content=iter([b" " * 600_000] * 2)).status_code == 413


@pytest.mark.parametrize("seed", range(3))
def test_depth_is_measured_as_a_parser_would(seed):
    rng = random.Random(seed)

    def value(depth):
        text = "".join(rng.choices('[]{},"\\é', k=rng.randint(0, 6)))
        return {text: [text, value(depth - 2), text]} if depth else text

    for depth in range(2, 40, 2):
        padding = "[" * (seed << 20)  # so that a string spans the pieces that are scanned
        body = json.dumps([padding if depth < 6 else "", value(depth)]).encode()
        Limits(json_depth=depth + 1).check_json(body)
        with pytest.raises(RequestError, match="json_depth"):
            Limits(json_depth=depth).check_json(body)


def test_the_defaults_take_a_long_agent_history(scripted):
    fields = {f"p{i}": {"type": "string", "description": "A thing. " * 9} for i in range(8)}
    body = {
        "messages": [user("a word " * 64)] * 1000,
        "tools": [tool(f"f{i}", **fields) for i in range(200)],
    }
    assert scripted.http.post("/tokenize", json=body).json()["count"] > 128_000


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, lambda text: {"messages": [user(text)]}),
        (CHAT, lambda text: {"messages": [{"role": "assistant", "content": text}, user("a")]}),
        (RAW, lambda text: {"prompt": text}),
        (RESPONSES, lambda text: {"input": text, "truncation": "auto"}),
    ],
)
def test_a_prompt_far_over_the_context_is_not_tokenized_whole(scripted, monkeypatch, route, body):
    monkeypatch.delattr("tokenlane.processors.input.tokenize._encode")
    error = scripted.http.post(route, json=body("word " * 4_000_000)).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "8192" in error["message"]


def test_what_would_multiply_is_refused(scripted):
    scoring = {"query": "a" * 100_000, "items": ["b"] * 2000, "label_token_ids": [1]}
    assert "limits.body_size" in scripted.http.post("/v1/score", json=scoring).text
    marked = [{"role": "assistant", "content": "<" * 500_000}] * 4
    assert "max_output" in scripted.http.post(CHAT, json={"messages": [*marked, user("a")]}).text


def test_a_prompt_of_very_long_tokens_still_fits(scripted):
    reply = scripted.http.post(RAW, json={"prompt": ("-" * 64 + "\n") * 2000})
    assert reply.json()["usage"]["prompt_tokens"] < 8192


@pytest.mark.parametrize(
    ("option", "loop"),
    [
        ("fuel", "{% for a in range(3000) %}{% for b in range(3000) %}{% endfor %}{% endfor %}"),
        (
            "max_output",
            "{% for a in range(9999) %}{{ m.content }}{% endfor %}",
        ),
    ],
)
def test_a_template_that_runs_away_is_stopped(smol, option, loop):
    template = "{% for m in messages %}{{ m.content }}{% if 'go!' in m.content %}" + loop
    chain = [{"chat_template": {"fuel": 2_000_000, "max_output": 100_000}}, "tokenize"]
    model = served(variant(smol, template + "{% endif %}{% endfor %}"), input={"chat": chain})
    assert prepare(model, [user("stay")]).token_ids
    with pytest.raises(RequestError, match=option):
        prepare(model, [user("go! " * 100)])


def test_a_full_queue_answers_429_and_waiting_streams_get_keep_alives(tight):
    tight.executor.script = [HANG]
    with ExitStack() as streams:
        waiting = [
            streams.enter_context(tight.http.stream("POST", CHAT, json=HI | {"stream": True}))
            for _ in range(2)
        ]
        background = tight.client.responses.create(input="a", background=True)
        refused = wait_for(
            lambda: [r for r in [tight.http.post(CHAT, json={})] if r.status_code == 429]
        )[0]
        assert refused.headers["retry-after"] == "1"
        assert "`limits.queue`" in refused.text
        assert tight.http.get("/health").status_code == 200
        assert ": keep-alive" in waiting[0].iter_lines()
    tight.client.responses.cancel(background.id)
    wait_for(lambda: tight.executor.aborts == 3)
    assert tight.http.post(CHAT, json={}).status_code == 400


def test_a_request_that_never_arrives_is_ended(tight):
    begun = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n"
    with connect(tight) as silent, connect(tight) as headers, connect(tight) as body:
        headers.sendall(begun)
        body.sendall(begun + b"\r\n{")
        assert silent.recv(999) == b""
        for each in (headers, body):
            answer = each.makefile("rb").read()
            assert answer.startswith(b"HTTP/1.1 408")
            assert b"limits.send_seconds" in answer


@pytest.mark.parametrize(("kibibytes", "status"), [(200, b"200"), (600, b"431")])
def test_headers_up_to_their_limit_and_past_it(scripted, kibibytes, status):
    with connect(scripted) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nConnection: close\r\n")
        for number in range(kibibytes // 20):
            if select.select([connection], [], [], 0.02)[0]:  # It has answered.
                break
            connection.sendall(b"X-%d: %b\r\n" % (number, b"a" * (20 << 10)))
        else:
            connection.sendall(b"\r\n")
        answer = connection.recv(9999)
    assert answer.split()[1] == status
    assert (b"The headers are over the limit" in answer) == (status == b"431")


def test_a_later_request_on_a_connection_has_the_same_limits(tight):
    with connect(tight) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        first = b""
        while not first.endswith(b"}"):
            first += connection.recv(999)
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_a_reply_may_take_longer_than_a_request(tight):
    tight.executor.script = [HANG]
    with tight.http.stream("POST", CHAT, json=HI | {"stream": True}) as stream:
        beats = (line for line in stream.iter_lines() if "keep-alive" in line)
        assert [next(beats) for _ in range(30)]


def test_a_client_that_stops_reading_is_dropped(tight):
    tight.executor.script = [20] * 8000
    body = json.dumps(
        {"prompt": "a", "max_tokens": 8000, "stream": True, "rid": "r" * 2000}
    ).encode()
    with connect(tight) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        assert wait_for(lambda: tight.executor.aborts) == 1
