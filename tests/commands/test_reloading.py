"""SIGHUP, sent to the real command."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import httpx
import psutil
import pytest

from support.conversations import user
from support.models import SMOL
from support.servers import launched, wait_for
from support.steered import EXECUTOR
from support.upstreams import Vllm
from tokenlane.deployment import load_deployment
from tokenlane.rereading import reread_models, tokenizers_of
from tokenlane.wiring import read_models


def stamped(text, **options):
    return [{"support.middleware:Stamp": {"text": text, **options}}]


@contextmanager
def reloadable(folder, deployment):
    def outcomes():
        lines = (folder / "server.log").read_text().splitlines()
        return [line for line in lines if "Reloaded" in line or "The reload failed" in line]

    def reload(changed):
        """The line that the log got."""
        count = len(outcomes())
        file.write_text(changed if isinstance(changed, str) else json.dumps(changed))
        server.process.send_signal(signal.SIGHUP)
        return wait_for(lambda: outcomes()[count:], 120)[0]

    (file := folder / "d.yaml").write_text(json.dumps(deployment))
    with launched(folder, "-c", "d.yaml") as server:
        yield server, reload


def ask(server, key="none", **fields):
    """On a connection of its own, so that any worker may get it."""
    body = {"model": "m", "messages": [user("a")], **fields}
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=60)


def text(reply):
    return reply.json()["choices"][0]["message"]["content"]


@contextmanager
def traffic(server):
    def keep_asking():
        while not done.wait(0.05) and len(texts) < 5000:
            texts.append(text(ask(server)))

    done, texts = Event(), []
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(2)]
        try:
            yield texts
        finally:
            done.set()
    for client in clients:
        client.result()


def test_everything_changes_and_open_requests_finish_as_they_began(tmp_path):
    log, slowly = tmp_path / "hooks", EXECUTOR | {"reply": "word " * 2000, "pause": 0.05}
    model = {"source": SMOL, "name": "m", "executor": EXECUTOR, "middleware": stamped("A")}
    slow = {"source": SMOL, "name": "slow", "executor": slowly}
    slow["middleware"] = stamped("S", log=str(log), freed=str(freed := tmp_path / "freed"))
    first = {"models": [model, slow]}
    (tmp_path / "t.jinja").write_text("New:{% for m in messages %}{{ m.content }}{% endfor %}")
    changed = model | {"middleware": stamped("B"), "chat_template": "t.jinja"}
    changed["input"] = {"chat": [{"system_prompt": {"text": "Rule."}}, "default"]}
    settings = {"api_keys": [{"name": "team", "key": "none"}], "limits": {"n": 1}, "port": 1}
    second = {"server": settings, "models": [changed, model | {"name": "added"}]}
    with reloadable(tmp_path, first) as (server, reload):
        body = {"model": "slow", "prompt": "a", "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as open_request:
            lines = open_request.iter_lines()
            with traffic(server) as texts:
                assert "Reloaded" in reload(second)
                wait_for(lambda: "Hello.B" in texts)
            assert set(texts) == {"Hello.A", "Hello.B"}
            assert [x.id for x in server.client.models.list()] == ["m", "added"]
            assert log.read_text() == "start S\n" and "word" in next(lines)
        wait_for(lambda: log.read_text() == "start S\nstop S\n")
        wait_for(freed.exists)
        assert [ask(server, "other").status_code, ask(server, n=2).status_code] == [401, 400]
        explained = server.http.post(
            "/explain", json={"model": "m", "messages": [user("a")]}, headers={"x-api-key": "none"}
        )
        assert explained.json()["prompt"] == "New:Rule.a"

        (tmp_path / "leaves.py").write_text("raise SystemExit('set MY_TOKEN')")
        for broken, cause in (
            ({"models": [model | {"middleware": ["leaves:Mine"]}]}, "set MY_TOKEN"),
            ("models: [", "d.yaml"),
            ({"models": [model | {"output": ["nonesuch"]}]}, "nonesuch"),
            ({"models": [model | {"middleware": stamped("C", fails=True)}]}, "no database"),
        ):
            assert "nothing has changed" in (line := reload(broken)) and cause in line
            assert (text(ask(server)), ask(server, "other").status_code) == ("Hello.B", 401)


def test_an_unchanged_model_keeps_its_engine_and_a_changed_one_is_replaced(tmp_path):
    def engines():
        children = psutil.Process(server.process.pid).children()
        return [x.pid for x in children if "engine" in str(x.cmdline())]

    def cached():
        usage = ask(server, messages=[user("word " * 50)], max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    model = {"source": SMOL, "name": "m", "executor": {"threads": 1}}
    with reloadable(tmp_path, {"models": [model]}) as (server, reload):
        (before,) = engines()
        assert cached() == 0
        assert "Reloaded" in reload({"models": [model | {"middleware": stamped("A")}]})
        assert (cached() > 0, engines()) == (True, [before])
        replaced = model | {"executor": {"threads": 1, "max_sequences": 3}}
        assert "Reloaded" in reload({"models": [replaced]})
        assert cached() == 0
        wait_for(lambda: not psutil.pid_exists(before))
        assert len(engines()) == 1


@pytest.mark.slow
def test_only_a_tokenizer_that_has_changed_is_loaded_again(smol, tmp_path):
    small = shutil.ignore_patterns("*.safetensors")
    folders = [shutil.copytree(smol.folder, tmp_path / x, ignore=small) for x in ("same", "new")]
    (file := tmp_path / "d.yaml").write_text(
        json.dumps({"models": [{"source": str(each)} for each in folders]})
    )
    deployment = load_deployment(file)
    known = tokenizers_of(before := read_models(deployment))
    changed = json.loads((folders[1] / "tokenizer.json").read_text())
    changed["model"]["merges"] = []
    (folders[1] / "tokenizer.json").write_text(json.dumps(changed))
    same, new = reread_models(deployment, file, known)
    assert same.tokenizer is before[0].tokenizer
    assert new.tokenizer.encode("the").tokens == ["t", "h", "e"]


@pytest.mark.slow
@pytest.mark.parametrize("pool", [1, 0])
def test_several_workers_change_together(smol, tmp_path, pool):
    def deployment(*middleware):
        model = {"source": SMOL, "name": "m", "executor": upstream.executor}
        settings = {"server": {"workers": 2}, "preprocess": {"workers": pool}}
        return settings | {"models": [model | {"middleware": middleware}]}

    def answer_without(worker):
        worker.suspend()
        try:
            return text(ask(server))
        finally:
            worker.resume()

    with Vllm(smol) as upstream, reloadable(tmp_path, deployment(*stamped("A"))) as running:
        server, reload = running
        children = psutil.Process(server.process.pid).children()
        workers = [child for child in children if "spawn_main" in str(child.cmdline())]
        with traffic(server):
            assert "no database" in reload(deployment(*stamped("C", fails=True)))
            assert "Reloaded" in reload(deployment(*stamped("B")))
        assert list(map(answer_without, workers)) == ["Hello.B"] * 2
