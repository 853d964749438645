"""What holds for requests holds for sockets and their frames."""

import json
import logging
import signal
import socket as tcp
from contextlib import ExitStack
from unittest.mock import patch

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from support.nginx import nginx
from support.responses import text_of
from support.servers import in_thread, launched, metric, wait_for
from support.sockets import bare, client_of, opened
from support.steered import EXECUTOR, HANG
from tokenlane.apis.http.server import HttpServer

ORIGIN = "https://app.example"
KEY = {"authorization": "Bearer a"}
LIMITS = {"queue": 1, "sockets": 2, "body_size": 4096, "send_seconds": 1, "read_seconds": 0.2}
UPGRADE = (
    b"GET /v1/responses HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer a\r\nConnection: Upgrade\r\n"
    b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %b==\r\n\r\n"
) % (b"A" * 22)


@pytest.fixture(scope="module")
def tight_server(thinking_model):
    settings = {"api_keys": ["a", "b"], "cors_origins": [ORIGIN], "inspect_requests": 9}
    with (
        patch("support.servers.HttpServer", wraps=HttpServer) as made,
        in_thread(thinking_model, limits=LIMITS, **settings) as server,
    ):
        server.http.headers.update(KEY)
        yield server, made.call_args.args[0]


@pytest.fixture
def tight(tight_server):
    server, admission = tight_server
    server.executor.reset()
    yield server
    wait_for(lambda: not admission._open)


def handshake(server, *arguments, **options):
    """Its status, and the body of a refusal."""
    try:
        with bare(server, *arguments, **options):
            return 101, None
    except InvalidStatus as refusal:
        return refusal.response.status_code, json.loads(refusal.response.body)["error"]


def upgraded(server, before=b""):
    connection = tcp.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30)
    connection.sendall(before + UPGRADE)
    return connection


def frame(**fields):
    text = json.dumps({"type": "response.create"} | fields)
    return Frame(Opcode.TEXT, text.encode()).serialize(mask=True)


def test_a_handshake_needs_a_key_and_a_route(tight):
    assert handshake(tight)[1]["code"] == "invalid_api_key"
    assert handshake(tight, "/v1/models", additional_headers=KEY)[0] == 404
    assert tight.http.get("/v1/responses").status_code == 426
    with opened(tight, "a") as own, opened(tight, "b") as other:
        previous = own.respond(input="Hi", store=True)["id"]
        assert other.refusal(input="Hi", previous_response_id=previous)["status"] == 400


def test_a_foreign_page_cannot_open_a_socket(tight, scripted):
    assert handshake(tight, origin=ORIGIN, additional_headers=KEY)[0] == 101
    assert handshake(tight, origin=f"{ORIGIN}.evil", additional_headers=KEY)[0] == 403
    assert handshake(scripted, origin=scripted.url)[0] == 101
    for origin in (ORIGIN, "null", "", "http://127.0.0.1:1"):
        assert "cors_origins" in handshake(scripted, origin=origin)[1]["message"]


def test_sockets_are_counted_and_only_frames_take_places_in_the_queue(tight):
    tight.executor.earlier_scripts = [["Fine."], ["Fine."], [HANG]]
    with opened(tight, "a") as one:
        with opened(tight, "a") as two:
            assert "limits.sockets" in handshake(tight, additional_headers=KEY)[1]["message"]
            assert tight.http.post("/v1/responses", json={"input": "Hi"}).status_code == 200
            again = {"input": "Hi", "previous_response_id": one.respond(input="Hi")["id"]}
            two.begin(input="Hi")
            assert tight.http.post("/v1/responses", json={"input": "Hi"}).status_code == 429
            assert one.refusal(**again)["status"] == 429
        wait_for(lambda: metric(tight, "requests_total", outcome="aborted"))
        assert tight.executor.aborts == 1
        one.respond(**again)


def test_each_frame_is_counted_logged_and_inspected(tight, caplog):
    caplog.set_level(logging.INFO, "tokenlane.requests")
    labels = {"route": "/v1/responses", "model_name": "m", "outcome": "success"}
    before = metric(tight, "requests_total", **labels)
    with bare(tight, additional_headers=KEY | {"x-request-id": "mine"}) as raw:
        assert raw.response.headers["x-request-id"] == "mine"
        for _ in range(2):
            client_of(raw).respond(input="Hi")
        wait_for(lambda: metric(tight, "requests_total", **labels) == before + 2)
    lines = [each.fields for each in caplog.records if each.fields.get("socket") == "mine"]
    assert [bool(line["completion_tokens"]) for line in lines] == [True, True]
    recent = tight.http.get("/inspect/requests").text
    assert '"completion_tokens"' in recent
    assert "mine" not in recent


def test_a_reload_changes_the_keys_and_an_idle_socket_holds_no_model(tight, tight_server):
    _, admission = tight_server
    models, settings = admission.models, admission.settings
    with opened(tight, "a") as socket:
        socket.respond(input="Hi")
        wait_for(lambda: not admission.is_using(models))
        admission.configure(models, type(settings)(api_keys=["b"]))
        try:
            assert socket.refusal(input="Hi")["status"] == 401
            with pytest.raises(ConnectionClosed, match="1008"):
                socket.next()
        finally:
            admission.configure(models, settings)


@pytest.mark.parametrize("size", [4097, 3_000_000])
def test_a_frame_up_to_the_limit_and_past_it(tight, size):
    create = json.dumps({"type": "response.create", "input": "Hi"})
    with bare(tight, additional_headers=KEY) as raw:
        raw.send(create.ljust(4096))
        assert client_of(raw).until()[-1]["type"] == "response.completed"
        raw.send(create.ljust(size))
        error = client_of(raw).next()
        assert (error["status"], "limits.body_size" in error["error"]["message"]) == (413, True)
        with pytest.raises(ConnectionClosed, match="1009"):
            raw.recv(30)


def test_a_long_event_arrives_whole_in_fragments(scripted, monkeypatch):
    monkeypatch.setattr("tokenlane.apis.http.replies._CHUNK_BYTES", 7)
    scripted.executor.script = ["Grüße 🙂"]
    with opened(scripted) as client:
        assert text_of(client.respond(input="a")) == "Grüße 🙂"


def test_a_socket_may_idle_but_a_frame_may_not(tight):
    with opened(tight, "a") as idle, upgraded(tight) as slow:
        assert b"101" in slow.recv(999)
        slow.sendall(frame(input="Hi")[:-1])
        assert b"limits.send_seconds" in slow.makefile("rb").read()
        idle.respond(input="Hi")


def test_a_client_that_stops_reading_is_dropped(tight):
    tight.executor.script = [20] * 8000 + [HANG]
    with upgraded(tight) as connection:
        connection.recv(999)
        connection.sendall(frame(input="Hi", stream_id="a" * 256))
        assert wait_for(lambda: tight.executor.aborts) == 1


def test_an_upgrade_behind_an_unanswered_request_ends_both(tight):
    tight.executor.script = [HANG]
    head = b"POST /v1/responses HTTP/1.1\r\nAuthorization: Bearer a\r\nContent-Length: 13\r\n\r\n"
    with upgraded(tight, head + b'{"input":"a"}') as connection:
        assert connection.recv(999) == b""


def test_an_old_socket_is_told_to_reconnect(thinking_model):
    with (
        in_thread(thinking_model, limits={"socket_seconds": 0.05}) as server,
        opened(server) as socket,
    ):
        assert socket.next()["error"]["code"] == "websocket_connection_limit_reached"
        with pytest.raises(ConnectionClosed, match="1000"):
            socket.next()


def test_draining_closes_idle_sockets_and_gives_the_others_time(thinking_model):
    executor = thinking_model.executor
    executor.reset()
    executor.earlier_scripts, executor.pause = [[HANG], ["a b c d e f g h"]], 0.05
    with ExitStack() as sockets:
        with in_thread(thinking_model, drain_seconds=3) as server:
            idle, stuck, slow = (client_of(sockets.enter_context(bare(server))) for _ in range(3))
            stuck.begin(input="Hi")
            stuck.create(input="Too late.")
            slow.begin(input="Hi")
        assert stuck.until()[-1]["error"]["code"] == "shutting_down"
        assert text_of(slow.until()[-1]["response"]) == "a b c d e f g h"
        assert stuck.next()["status"] == 503
        for each in (idle, stuck, slow):
            with pytest.raises(ConnectionClosed, match="1012"):
                each.next()


def test_the_example_proxy_passes_sockets(scripted, tmp_path):
    with nginx(tmp_path, [httpx.URL(scripted.url).port] * 2) as proxy:
        with bare(proxy, origin=proxy.url) as raw:
            client_of(raw).respond(input="Hi")
        assert handshake(proxy, origin=ORIGIN)[0] == 403


@pytest.mark.slow
def test_a_socket_outlives_a_reload_and_gets_the_new_model(smol, tmp_path):
    def deploy(reply):
        model = {"source": str(smol.folder), "name": "m", "executor": EXECUTOR | {"reply": reply}}
        (tmp_path / "d.yaml").write_text(json.dumps({"models": [model]}))

    deploy("Old.")
    with launched(tmp_path, "-c", "d.yaml") as server, opened(server) as socket:
        previous = socket.respond(input="Hi", stream_id="a")["id"]
        for reply in ("New.", "Newer."):
            deploy(reply)
            server.process.send_signal(signal.SIGHUP)
            wait_for(lambda reply=reply: text_of(socket.respond(input="Hi")) == reply, 120)
        assert text_of(socket.respond(input="Hi", previous_response_id=previous)) == "Newer."
        server.process.terminate()
        assert server.process.wait(20) == 0
    assert "Traceback" not in (tmp_path / "server.log").read_text()
