"""Several workers on one port, and several replicas behind nginx."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest

from support.models import served
from support.nginx import nginx
from support.postgres import postgres
from support.responses import respond, text_of
from support.servers import COMMAND, free_port, in_thread, launched, wait_for
from support.upstreams import HANG, Vllm
from tokenlane.cli import main


def deployment(folder, smol, executor, **settings):
    models = [{"source": str(smol.folder), "name": "m", "executor": executor}]
    (file := folder / "d.yaml").write_text(json.dumps({"models": models, **settings}))
    return str(file)


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "spawn_main" in str(child.cmdline())]


def test_a_conversation_outlives_either_replica(smol, tmp_path):
    def replica(number, workers):
        (folder := tmp_path / str(number)).mkdir()
        settings = {"store": store, "server": {"workers": workers}}
        file = deployment(folder, smol, upstream.executor, **settings)
        return running.enter_context(launched(folder, "-c", file, port=ports[number]))

    def converse():
        for _ in range(2):  # Turns fall to both replicas, while there are two.
            said.append(f"Turn {len(said)}.")
            previous = turns[-1]["id"] if turns else None
            turns.append(respond(balancer, input=said[-1], previous_response_id=previous))
            prompt = smol.vocabulary.decode(upstream.bodies[-1]["token_ids"])
            assert all(x in prompt for x in said) and prompt.count("Hello.") == len(said) - 1

    ports, said, turns = [free_port(), free_port()], [], []
    with postgres() as cluster, Vllm(smol) as upstream, ExitStack() as running:
        store = {"url": cluster.format("postgres")}
        with ThreadPoolExecutor() as pool:
            first, second = pool.map(replica, (0, 1), (2, 1))
        balancer = running.enter_context(nginx(tmp_path, ports))
        converse()

        upstream.earlier = [["Slowly", HANG]]
        background = respond(first, input="a", background=True)["id"]
        wait_for(lambda: not upstream.earlier)
        wait_for(lambda: second.client.responses.retrieve(background).status == "in_progress")
        assert second.client.responses.cancel(background).status == "cancelled"
        wait_for(lambda: upstream.aborts == 1)

        workers = workers_of(first)
        assert len(workers) == 2
        (memory,) = re.findall(
            r"^process_resident_memory_bytes (.*)", first.http.get("/metrics").text, re.M
        )
        assert float(memory) > sum(worker.memory_info().rss for worker in workers)
        first.process.kill()  # Its workers must not stay behind and hold the port.
        wait_for(lambda: not any(x.is_running() and x.status() != "zombie" for x in workers))
        converse()
        model = served(smol, name="m", executor=upstream.executor)
        running.enter_context(in_thread(model, store=store, start=True, port=ports[0]))
        second.process.kill()
        second.process.wait()
        converse()


@pytest.mark.slow
def test_every_worker_serves_and_a_dead_one_is_replaced(smol, tmp_path):
    def answers_without(worker):
        worker.suspend()
        try:
            with closing(httpx.Client(base_url=server.url, timeout=120)) as fresh:
                return text_of(fresh.post("/v1/responses", json={"input": "a"}).json())
        finally:
            worker.resume()

    with Vllm(smol) as upstream:
        file = deployment(tmp_path, smol, upstream.executor, server={"workers": 2})
        with launched(tmp_path, "-c", file) as server:
            doomed, other = workers_of(server)
            assert answers_without(doomed) == answers_without(other) == "Hello."
            assert server.log.count("is ready at") == server.log.count("vLLM at") == 1
            doomed.kill()
            assert answers_without(other) == "Hello."
            workers = workers_of(server)
        assert server.process.returncode == 0 and not any(x.is_running() for x in workers)


@pytest.mark.slow
def test_a_workers_fault_ends_the_start_with_one_message(smol, tmp_path):
    with Vllm(smol) as upstream:
        executor = upstream.executor | {"api_key": "wrong"}
        store = {"url": f"sqlite:///{tmp_path}/store.db"}
        file = deployment(tmp_path, smol, executor, server={"workers": 2, "port": 0}, store=store)
        ended = subprocess.run([*COMMAND, "serve", "-c", file], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("refuses the `api_key`")) == (1, 1), ended.stderr
    assert "Traceback" not in ended.stderr


def test_workers_are_refused_with_a_local_model(smol, tmp_path, capsys):
    assert main(["check", "-c", deployment(tmp_path, smol, {}, server={"workers": 2})]) == 1
    assert "`server.workers` needs remote executors" in capsys.readouterr().err
