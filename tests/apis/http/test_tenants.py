"""Named keys: their models, weights and limits, and what stays theirs."""

import logging
from contextlib import ExitStack

import openai
import pytest

from support.batches import finished, line, submit
from support.conversations import user
from support.models import served
from support.responses import last_prompt, respond
from support.servers import in_thread, metric, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane import ConfigError
from tokenlane.apis.http.quotas import Quota, TooManyRequests
from tokenlane.apis.http.settings import KeyLimits
from tokenlane.deployment import load_deployment

ROUTE = "/v1/completions"


def team(key="secret-a", **settings):
    return {"name": "team", "key": key, **settings}


def ask(server, key="secret-a", route=ROUTE, **fields):
    return server.http.post(route, json=fields or {"prompt": "Hi"}, headers={"x-api-key": key})


def use(server, key):
    server.http.headers["x-api-key"] = server.client.api_key = key


def hang(server, streams, key):
    body, headers = {"prompt": "a", "stream": True}, {"x-api-key": key}
    return streams.enter_context(server.http.stream("POST", ROUTE, json=body, headers=headers))


@pytest.fixture
def model(thinking_model):
    thinking_model.executor.reset()
    return thinking_model


def test_a_key_sees_only_its_models(model, smol):
    other = served(smol, name="private", executor=EXECUTOR)
    with in_thread(model, other, api_keys=[team(models=["m"]), "all"]) as server:
        assert ask(server, "all", model="private", prompt="a").status_code == 200
        use(server, "secret-a")
        assert [card.id for card in server.client.models.list()] == ["m"]
        assert ask(server).json()["model"] == "m"
        assert "private" not in server.http.get("/").text + ask(server, model="x", prompt="a").text
        chat = {"model": "private", "messages": [user("a")], "max_tokens": 1}
        for route in ("/v1/chat/completions", "/v1/messages", "/tokenize"):
            assert ask(server, route=route, **chat).status_code == 404
        (error,) = finished(server, submit(server, [line("a", **chat)]))[2]
        assert error["response"]["status_code"] == 404


def test_requests_a_minute_with_openais_headers(model):
    keys = [team(key, limits={"requests_per_minute": 2}) for key in ("secret-a", "secret-b")]
    with in_thread(model, api_keys=[*keys, "free"]) as server:
        replies = [ask(server, key) for key in ("secret-a", "secret-b", "secret-a", "free")]
        assert [reply.status_code for reply in replies] == [200, 200, 429, 200]
        left = [reply.headers.get("x-ratelimit-remaining-requests") for reply in replies]
        assert left == ["1", "0", "0", None]
        assert replies[2].headers["x-ratelimit-limit-requests"] == "2"
        assert 1 < int(replies[2].headers["retry-after"]) <= 30
        use(server, "secret-b")
        with pytest.raises(openai.RateLimitError, match="requests_per_minute"):
            server.client.completions.create(model="m", prompt="a")
        assert ask(server, route="/v1/messages").json()["error"]["type"] == "rate_limit_error"
        assert server.client.models.list().data
        assert metric(server, "requests_total", route=ROUTE, status="429") == 2


def test_tokens_a_minute_count_what_usage_does(model):
    model.executor.tokens_per_step, model.executor.script = 3, ["word " * 7]
    with in_thread(model, api_keys=[team(limits={"tokens_per_minute": 60})]) as server:
        first = ask(server, prompt=["a b c", "d"], n=2)
        used, headers = first.json()["usage"]["total_tokens"], first.headers
        assert 0 <= int(headers["x-ratelimit-remaining-tokens"]) - (60 - used) <= 3
        use(server, "secret-a")
        assert metric(server, "key_tokens_total", key="team") == used
        assert ask(server, prompt=["a " * 100] * 2).status_code == 200
        refused = ask(server)
        assert (refused.status_code, int(refused.headers["retry-after"]) > 100) == (429, True)
        assert "tokens_per_minute" in refused.json()["error"]["message"]


def test_a_quota_refills_evenly_and_is_ready_when_it_said():
    now = [0.0]
    (quota := Quota(lambda: now[0])).configure(
        KeyLimits(requests_per_minute=6, tokens_per_minute=600)
    )
    quota.take_request()
    quota.take_tokens(1499, check=True)
    assert dict(quota.headers())[b"x-ratelimit-reset-tokens"] == b"2m29.9s"
    with pytest.raises(TooManyRequests) as refusal:
        quota.take_tokens(1, check=True)
    now[0] += refusal.value.seconds - 1
    with pytest.raises(TooManyRequests):
        quota.take_request()
    now[0] += 1
    quota.take_request()
    now[0] += 3600
    assert dict(quota.headers())[b"x-ratelimit-remaining-requests"] == b"6"


def test_requests_at_once_include_those_in_the_background(model):
    model.executor.script = ["a", HANG]
    keys = [team(limits={"concurrent_requests": 2})]
    with in_thread(model, api_keys=keys) as server, ExitStack() as streams:
        use(server, "secret-a")
        running = respond(server, input="a", background=True)
        assert [hang(server, streams, "secret-a").status_code for _ in range(2)] == [200, 429]
        server.client.responses.cancel(running["id"])
        assert hang(server, streams, "secret-a").status_code == 200


def test_a_client_that_waits_for_each_reply_has_one_at_once(model):
    with in_thread(model, api_keys=[team(limits={"concurrent_requests": 1})]) as server:
        assert {ask(server, prompt="a", stream=n % 2 == 0).status_code for n in range(100)} == {200}


def test_a_hang_up_frees_its_place_at_once(model):
    model.executor.script = ["a", HANG]
    with in_thread(model, api_keys=[team(limits={"concurrent_requests": 1})]) as server:
        for _ in range(10):
            with ExitStack() as streams:
                assert hang(server, streams, "secret-a").status_code == 200


def test_a_secret_as_a_file_holds_it(model):
    with in_thread(model, api_keys=[team("named\n"), "plain\r\n"]) as server:
        assert [ask(server, key).status_code for key in ("named", "plain")] == [200, 200]


def test_a_full_queue_still_takes_other_keys_up_to_their_share(model):
    model.executor.script = ["a", HANG]
    keys = ["flood", team(weight=3)]
    with in_thread(model, api_keys=keys, limits={"queue": 4}) as server, ExitStack() as streams:
        for key, share in (("flood", 4), ("secret-a", 3)):
            statuses = [hang(server, streams, key).status_code for _ in range(share + 1)]
            assert statuses == [200] * share + [429]
        use(server, "flood")
        assert ask(server, "flood", f"{ROUTE}/").status_code == 429
        assert metric(server, "requests_total", route=ROUTE, status="429") == 3
    shares = {request.share for request in model.executor.requests}
    assert sorted(share.weight for share in shares) == [1, 3]


def test_logs_and_metrics_have_the_name_and_not_the_key(model, caplog):
    caplog.set_level(logging.INFO, "tokenlane")
    with in_thread(model, api_keys=[team()]) as server:
        use(server, "secret-a")
        ask(server, prompt="a", priority=-3)
        wait_for(lambda: metric(server, "key_requests_total", key="team", status="200"))
        wait_for(lambda: metric(server, "event_loop_lag_seconds_count"))
        fields = [getattr(record, "fields", {}) for record in caplog.records]
        assert "secret-a" not in server.http.get("/metrics").text + str(fields)
    assert [each["key"] for each in fields if each.get("route") == ROUTE] == ["team"]
    assert model.executor.requests[0].share.priority == -3


def test_what_a_key_stored_follows_its_name(model, url):
    def serve(*keys):
        return in_thread(model, store={"url": url}, api_keys=[*keys, "stranger"])

    def store(server, key):
        use(server, key)
        made = respond(server, input=f"Said with {key}")
        batch = finished(server, submit(server, [line("a")]))[0]
        conversation = server.client.conversations.create()
        paths = [f"responses/{made['id']}", f"conversations/{conversation.id}"]
        return made, [*paths, f"batches/{batch.id}", f"files/{batch.output_file_id}"]

    def statuses(server, key, paths):
        return {server.http.get(f"/v1/{x}", headers={"x-api-key": key}).status_code for x in paths}

    with serve("one", "two") as server:
        (first, of_one), (_, of_two) = store(server, "one"), store(server, "two")
    with serve(team("one"), team("two")) as server:
        _, named = store(server, "one")
    with serve(team("new")) as server:
        everything = [*of_one, *of_two, *named]
        found = [statuses(server, key, everything) for key in ("new", "stranger", "one")]
        assert found == [{200}, {404}, {401}]
        use(server, "new")
        reference = {"type": "item_reference", "id": first["output"][0]["id"]}
        respond(server, input=[user("b"), reference, user("c")], previous_response_id=first["id"])
        assert "Said with one" in last_prompt(server)
    with serve(team("new"), "two") as server:
        assert (statuses(server, "new", of_two), statuses(server, "two", named)) == ({404}, {404})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("{name: a, key: k, models: [typo]}", "`typo`, which is no model's name"),
        ("{name: a, key: k}, {name: a, key: l, weight: 2}", "the same models, weight and limits"),
        ("{name: a, key: k, weight: 0}", "weight"),
        ("{name: a, key: k, limits: {rpm: 3}}", "rpm"),
    ],
)
def test_a_fault_in_the_keys_stops_the_start(tmp_path, keys, cause):
    (file := tmp_path / "d.yaml").write_text(f"server: {{api_keys: [{keys}]}}\nmodels: [source: m]")
    with pytest.raises(ConfigError, match=cause):
        load_deployment(file)
