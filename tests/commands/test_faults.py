"""The real command, with its processes killed, frozen and told to stop."""

import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from support.conversations import user
from support.servers import COMMAND, launched, metric, wait_for
from support.steered import EXECUTOR

CHAT = "/v1/chat/completions"
LONG = {"messages": [user("Count.")], "stream": True, "ignore_eos": True, "max_tokens": 4000}


@contextmanager
def under_way(server, **fields):
    with server.http.stream("POST", CHAT, json=LONG | fields) as stream:
        events = (line.removeprefix("data: ") for line in stream.iter_lines() if "data: " in line)
        next(events)
        yield events


def error_of(events):
    *_, last, done = events
    assert done == "[DONE]"
    return json.loads(last).get("error", {}).get("code")


def child(server, word):
    return next(
        x for x in psutil.Process(server.process.pid).children() if word in " ".join(x.cmdline())
    )


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_engine_a_worker_and_the_server_are_killed_in_mid_stream(smol, tmp_path):
    model = {"source": str(smol.folder), "executor": {"step_timeout": 3}}
    (tmp_path / "d.yaml").write_text(json.dumps({"preprocess": {"workers": 1}, "models": [model]}))

    def ask(**fields):
        body = {"messages": [user("Name a colour. " * 9)], "guided_choice": ["red"], **fields}
        reply = server.http.post(CHAT, json=body).json()
        assert reply["choices"][0]["message"]["content"] == "red"
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with launched(tmp_path, "-c", "d.yaml") as server:
        assert [ask(), ask(), ask(cache_salt="x")] == [0, 64, 0]
        assert metric(server, "request_queue_time_seconds_count") == 3
        with under_way(server) as events:
            child(server, "spawn_main").kill()
            assert not any("error" in next(events) for _ in range(20))
            wait_for(lambda: metric(server, "kv_cache_usage_perc"))
            child(server, "engine.worker").kill()
            assert error_of(events) == "engine_unavailable"
        assert server.http.get("/health").status_code == 503
        wait_for(lambda: server.http.get("/health").status_code == 200, 120)
        assert (ask(), metric(server, "engine_restarts_total")) == (0, 1)

        with under_way(server) as events:
            (frozen := child(server, "engine.worker")).suspend()
            assert error_of(events) == "engine_unavailable"
        wait_for(lambda: server.http.get("/health").status_code == 200, 120)
        assert gone(frozen)

        with under_way(server) as events:
            family = psutil.Process(server.process.pid).children(recursive=True)
            server.process.kill()
            with pytest.raises(httpx.RemoteProtocolError):
                list(events)
        wait_for(lambda: all(map(gone, family)))


def test_sigterm_stops_admission_and_drains_for_the_set_time(smol, tmp_path):
    models = [
        {"source": str(smol.folder), "name": "slow", "executor": EXECUTOR | {"pause": 0.3}},
        {"source": str(smol.folder), "name": "stuck", "executor": EXECUTOR | {"hang": True}},
    ]
    (tmp_path / "d.yaml").write_text(json.dumps({"server": {"drain_seconds": 3}, "models": models}))
    with launched(tmp_path, "-c", "d.yaml", TOKENLANE_API_KEY="k1, k2") as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["authorization"] = "Bearer k2"
        with (
            under_way(server, model="stuck") as stuck,
            under_way(server, model="slow", ignore_eos=False) as slow,
        ):
            server.process.send_signal(signal.SIGTERM)
            assert error_of(slow) is None
            with pytest.raises(httpx.ConnectError):
                httpx.get(f"{server.url}/health")
            assert error_of(stuck) == "shutting_down"
        assert server.process.wait(20) == 0
    assert "Traceback" not in (tmp_path / "server.log").read_text()


def test_a_fault_at_the_start_is_one_line(smol, tmp_path):
    def last_words(*arguments, **environment):
        environment = os.environ | {"XDG_DATA_HOME": str(tmp_path)} | environment
        done = subprocess.run(
            [*COMMAND, "serve", *arguments], capture_output=True, text=True, env=environment
        )
        assert done.returncode == 1
        assert "Traceback" not in done.stderr
        return done.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in last_words(str(smol.folder), "--port", str(taken.getsockname()[1]))
    assert "empty" in last_words(str(smol.folder), TOKENLANE_API_KEY="")
