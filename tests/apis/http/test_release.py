"""A request's memory is freed as it ends. The collector counts objects, and would come too late."""

import asyncio
import gc
import json
import weakref

import pytest
from websockets.sync.client import connect

from support.conversations import user
from support.models import served
from support.servers import in_thread, wait_for
from support.steered import EXECUTOR
from tokenlane.apis.http import collector
from tokenlane.apis.http.socket_connection import LimitedSocket

CHAT, HI = "/v1/chat/completions", {"messages": [user("Hi")], "max_tokens": 5}


@pytest.fixture(scope="module")
def server(smol):
    plain = served(smol, name="m", executor=EXECUTOR)
    layered = served(smol, name="layered", executor=EXECUTOR, middleware=["retry"])
    with in_thread(plain, layered) as running:
        yield running


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        (CHAT, HI, 200),
        (CHAT, HI | {"stream": True}, 200),
        (CHAT, HI | {"model": "layered"}, 200),
        ("/v1/responses", {"input": "Hi"}, 200),
        ("/v1/messages", HI, 200),
        (CHAT, HI | {"messages": 3}, 400),
        (CHAT, HI | {"messages": [user("a " * 9000)]}, 400),
        (CHAT, HI | {"messages": [user("a " * 9000)], "model": "layered"}, 400),
        (CHAT, HI | {"model": "none"}, 404),
    ],
)
def test_nothing_of_a_request_waits_for_the_collector(server, no_collector, route, body, status):
    ended = []
    server.app.on_close = lambda context, route: ended.append(weakref.ref(context))
    reply = server.http.post(route, json={"model": "m"} | body, headers={"connection": "close"})
    assert reply.status_code == status
    wait_for(lambda: ended and ended[0]() is None, 10)


def test_nor_does_anything_of_a_socket(server, no_collector):
    gc.collect(0)
    ended = []
    server.app.on_close = lambda context, route: ended.append(weakref.ref(context))
    with connect(server.url.replace("http", "ws") + "/v1/responses", proxy=None):
        pass
    wait_for(lambda: ended and ended[0]() is None, 10)
    wait_for(lambda: not any(type(x) is LimitedSocket for x in gc.get_objects(0)), 10)


def test_a_full_pass_waits_until_no_request_is_open_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(collector, "_THRESHOLDS", gc.get_threshold())
    monkeypatch.setattr(collector, "_IDLE_SECONDS", 0)

    async def collects(requests):
        gc.collect(1)
        collector.FullPasses(requests).consider()
        await asyncio.sleep(0.001)
        return gc.get_count()[2] == 0

    assert not asyncio.run(collects(["open"]))
    assert asyncio.run(collects([]))
    monkeypatch.setattr(collector, "_LONGEST_WAIT_SECONDS", 0)
    assert asyncio.run(collects(["open"]))


def test_the_collector_does_not_walk_a_large_body(server, monkeypatch):
    monkeypatch.setattr("tokenlane.apis.http.collector._GRACE_SECONDS", 0)
    passes, before = [], gc.get_threshold()
    body = json.dumps(HI | {"model": "m", "unknown": [[]] * 100_000})
    gc.callbacks.append(count := lambda phase, _: passes.append(phase))
    reply = server.http.post(CHAT, content=body)
    gc.callbacks.remove(count)
    assert reply.status_code == 200
    assert passes.count("start") < 10
    wait_for(lambda: gc.get_threshold() == before)
