"""Batches, on SQLite and on PostgreSQL."""

import asyncio
import gzip
import json
import random

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from support.batches import CHAT, finished, ids, line, retrieve, submit
from support.conversations import user
from support.models import SMOL, served
from support.postgres import sql
from support.servers import in_thread, launched, metric, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane import ServerError
from tokenlane.apis.openai.store.batch_lease import LeaseLost, LineResult
from tokenlane.cli import main
from tokenlane.deployment import StoreConfig
from tokenlane.wiring import open_store

SCRIPTED = ("--set", f"executor.kind={EXECUTOR['kind']}")


def numbered(count):
    return [line(str(number)) for number in range(count)]


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        (CHAT, {"messages": [user("Hi")]}, ChatCompletion),
        ("/v1/completions", {"prompt": "Hi"}, Completion),
        ("/v1/responses", {"input": "Hi"}, Response),
    ],
)
def test_each_endpoint_answers_as_it_does_live(scripted, url, body, kind):
    scripted.executor.script = ["Hello\u2028there."]
    before = metric(scripted, "requests_total", route=url)
    batch = submit(scripted, [line(x, url, **body) for x in "ab"], url, metadata={"k": "v\0"})
    batch, results, errors = finished(scripted, batch)
    assert (ids(results), errors, batch.model, batch.metadata) == (
        ["a", "b"],
        [],
        "m",
        {"k": "v\0"},
    )
    assert metric(scripted, "requests_total", route=url) == before + 2
    usage = scripted.http.post(url, json=body).json()["usage"]
    for result in results:
        assert (result["error"], result["response"]["status_code"]) == (None, 200)
        reply = kind.model_validate_json(json.dumps(result["response"]["body"]), strict=True)
        assert "Hello\u2028there." in reply.model_dump_json()
    assert batch.usage.total_tokens == 2 * usage["total_tokens"] > batch.usage.output_tokens > 0
    assert [request.share.background for request in scripted.executor.requests] == [
        True,
        True,
        False,
    ]


def test_bad_lines_go_to_the_error_file_and_the_rest_run(thinking_model):
    hello = {"messages": [user("Hi")]}
    bad = [
        (b'{"custom_id": "cut", "bo', "not valid JSON"),
        (b'{"custom_id": "\xff"}', "UTF-8"),
        (b"[1]", "JSON object"),
        (b'{"body": ' + b"[" * 1900, "not valid JSON"),
        (json.dumps({"body": hello}), "`custom_id` is required"),
        (line("first"), "same `custom_id`"),
        (line("url", "/v1/files"), "`url`"),
        (json.dumps({"custom_id": "get", "method": "GET", "body": hello}), "`method`"),
        (json.dumps({"custom_id": "empty"}), "`body` must be"),
        (line("stream", **hello, stream=True), "`body.stream`"),
        (line("large", messages=[user("a" * 9000)]), "limits.body_size"),
        (line("model", **hello, model="other"), "`other` does not exist"),
        (line("route", messages=[]), "`messages`"),
    ]
    lines = [line("first"), *(text for text, _ in bad), line("half \ud83c"), line(7)]
    data = b"\n".join(x if isinstance(x, bytes) else x.encode() for x in lines)
    thinking_model.executor.reset()
    with in_thread(thinking_model, limits={"body_size": 2000}) as server:
        _, results, errors = finished(server, submit(server, data))
    assert ids(results) == ["first", "half \ufffd", 7]
    for number, (result, (_, cause)) in enumerate(zip(errors, bad, strict=True), 2):
        error = result["error"] or result["response"]["body"]["error"]
        assert cause in error["message"]
        assert error.get("line", number) == number


def test_a_file_as_windows_writes_it(scripted):
    data = b"\xef\xbb\xbf" + "\r\n \r\n".join(numbered(3)).encode() + b"\r\n\r\n"
    _, results, errors = finished(scripted, submit(scripted, data))
    assert (ids(results), errors) == (["0", "1", "2"], [])


def test_what_cannot_be_a_batch_is_refused_at_once(thinking_model):
    with in_thread(thinking_model, limits={"batch_lines": 2}) as server:
        for lines, fields, cause in [
            (numbered(3), {}, "limits.batch_lines"),
            (b"\n\n", {}, "no requests"),
            (gzip.compress(b"{}"), {}, "is compressed"),
            (numbered(1), {"endpoint": "/v1/moderations"}, "`endpoint`"),
            (numbered(1), {"completion_window": "31d"}, "`completion_window`"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                submit(server, lines, **fields)
        other = server.client.files.create(file=b"{}", purpose="user_data").id
        for file_id, status in ((other, 400), ("file-\0", 404)):
            body = {"input_file_id": file_id, "endpoint": CHAT}
            assert server.http.post("/v1/batches", json=body).status_code == status
        assert not server.client.batches.list().data
        assert submit(server, numbered(2)).request_counts.total == 2


def test_cancelling_keeps_what_was_answered_even_from_another_server(serve, url):
    with serve() as one, serve() as two:
        one.executor.earlier_scripts, one.executor.script = [["Done."]] * 2, [HANG]
        batch = submit(one, numbered(5))
        wait_for(lambda: retrieve(two, batch).request_counts.completed == 2)
        one.client.files.delete(batch.input_file_id)
        assert two.client.batches.cancel(batch.id).status == "cancelling"
        _, results, errors = finished(two, batch, "cancelled")
        assert sorted(ids(results + errors)) == list("01234")
        assert [x["error"]["code"] for x in errors] == ["batch_cancelled"] * 3
        assert one.executor.aborts == 3
    assert sql(url, "SELECT count(*) FROM tokenlane_batch_results") == 0


def test_a_batch_expires_and_cannot_then_be_cancelled(scripted):
    scripted.executor.script = [HANG]
    batch = submit(scripted, numbered(2), completion_window="1s")
    _, _, errors = finished(scripted, batch, "expired")
    assert [x["error"]["code"] for x in errors] == ["batch_expired"] * 2
    with pytest.raises(openai.ConflictError, match="expired"):
        scripted.client.batches.cancel(batch.id)


def test_a_restart_runs_only_what_is_unanswered_and_only_with_its_model(serve, url, smol):
    with serve() as server:
        server.executor.earlier_scripts, server.executor.script = [["Done."]] * 2, [HANG]
        batch = submit(server, numbered(5))
        wait_for(lambda: len(server.executor.requests) == 5)
    server.executor.reset()
    with in_thread(served(smol, name="other", executor=EXECUTOR), store={"url": url}) as stranger:
        finished(stranger, submit(stranger, numbered(1)))
        assert retrieve(stranger, batch).status == "in_progress"
    with serve() as server:
        assert ids(finished(server, batch)[1]) == list("01234")
        assert len(server.executor.requests) == 3


def test_a_server_that_lost_its_lease_writes_nothing(serve, url):
    with serve() as server:
        server.executor.script = [HANG]
        batch = submit(server, numbered(1))

    async def race(batches):
        slow = await batches.claim(["m"], [], [])
        assert await batches.claim(["m"], [], []) is None
        sql(url, "UPDATE tokenlane_batches SET lease_until = 0")
        await (await batches.claim(["m"], [], [])).save([LineResult(1, False, b"{}\n")])
        for write in (slow.save([LineResult(2, False, b"{}\n")]), slow.finish("completed", {})):
            with pytest.raises(LeaseLost):
                await write
        return await batches.get(batch.id, "")

    store = open_store(StoreConfig(url=url))
    assert asyncio.run(race(store.batches))["request_counts"]["completed"] == 1
    store.close()


def test_a_passing_fault_is_tried_again_and_a_lasting_one_is_not(scripted):
    faults = [ServerError("Restarting.", status=503), ServerError("Broken.")]
    scripted.executor.earlier_scripts = [[fault] for fault in faults]
    _, results, errors = finished(scripted, submit(scripted, numbered(2)))
    assert (len(results), errors[0]["response"]["status_code"]) == (1, 500)


def test_few_lines_start_while_a_client_waits_and_none_takes_its_place(thinking_model):
    (executor := thinking_model.executor).reset()
    executor.script = ["a", HANG]
    with in_thread(thinking_model, limits={"queue": 2}) as server:
        with server.client.completions.create(model="m", prompt="a", stream=True) as stream:
            next(stream)
            batch = submit(server, numbered(50))
            wait_for(lambda: len(executor.requests) == 5)
            executor.earlier_scripts = [["Live."]]
            assert (
                server.client.completions.create(model="m", prompt="a").choices[0].text == "Live."
            )
            assert len(executor.requests) == 6
        wait_for(lambda: len(executor.requests) == 52)
        assert retrieve(server, batch).status == "in_progress"


def test_batches_belong_to_their_key_and_are_paged(thinking_model):
    thinking_model.executor.reset()
    with in_thread(thinking_model, api_keys=["none", "other"]) as server:
        made = [finished(server, submit(server, numbered(1)))[0] for _ in range(3)]
        assert list(server.client.batches.list(limit=2)) == made[::-1]
        other, batch = server.client.with_options(api_key="other"), made[0]
        assert not other.batches.list().data
        for call in (other.batches.retrieve, other.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                call(batch.id)
        with pytest.raises(openai.NotFoundError):
            other.files.content(batch.output_file_id)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(
                input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"
            )


def test_a_key_with_many_batches_holds_up_no_other(thinking_model):
    (executor := thinking_model.executor).reset()
    executor.earlier_scripts = [[HANG]] * 4
    with in_thread(thinking_model, api_keys=["none", "other"]) as server:
        fifth = [submit(server, numbered(1)) for _ in range(5)][-1]
        wait_for(lambda: len(executor.requests) == 4)
        assert retrieve(server, fifth).status == "validating"
        server.client.api_key = "other"
        assert len(finished(server, submit(server, numbered(1)))[1]) == 1


def test_lines_wait_for_their_engine_and_for_a_model_that_a_reload_took(smol, monkeypatch):
    model, healthy = served(smol, name="m", executor=EXECUTOR), [True]
    monkeypatch.setattr(type(model.executor), "healthy", property(lambda _: healthy[0]))
    model.executor.pause = 0.01
    with in_thread(model, batch_concurrency=1) as server:
        batch = submit(server, [line(str(n), model="m", messages=[user("a")]) for n in range(9)])
        wait_for(lambda: model.executor.requests)
        models, settings = server.app.models, server.app.settings
        server.app.configure([], settings)
        wait_for(lambda: retrieve(server, batch).request_counts.completed)
        healthy[0], sent = False, len(model.executor.requests)
        server.app.configure(models, settings)
        assert retrieve(server, batch).request_counts.failed == 0
        assert len(model.executor.requests) == sent < 9
        healthy[0] = True
        assert len(finished(server, batch)[1]) == 9


def test_results_stop_at_the_limit_on_files(thinking_model):
    (executor := thinking_model.executor).reset()
    executor.earlier_scripts, executor.script = [["long " * 600]], [HANG]
    with in_thread(thinking_model, store={"max_files_size": 4000}) as server:
        with pytest.raises(openai.APIStatusError, match="max_files_size"):
            submit(server, b"1\n" * 10)
        _, results, errors = finished(server, submit(server, numbered(2)))
    assert len(results) == 1
    assert "store.max_files_size" in errors[0]["error"]["message"]


def test_the_command_writes_results_in_order(tmp_path, capsys):
    lines = [
        line("slow", messages=[user("a")], n=8),
        "{",
        line("raw", "/v1/completions", prompt="a"),
    ]
    lines.append(line("stored", "/v1/responses", input="a"))
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n\r\n".join(lines), "utf-8-sig")
    target.write_text("old\n" * 1000)
    assert main(["batch", SMOL, str(source), str(target), *SCRIPTED, "--strict"]) == 1
    results = [json.loads(x) for x in target.read_text().splitlines()]
    assert ids(results) == ["slow", None, "raw", "stored"]
    assert [x["response"] and x["response"]["status_code"] for x in results] == [
        200,
        None,
        200,
        200,
    ]
    assert "4/4" in capsys.readouterr().err
    (packed := tmp_path / "in.gz").write_bytes(gzip.compress(source.read_bytes()))
    for paths, cause in (
        ((packed, tmp_path / "other"), "is compressed"),
        ((source, source), "overwritten"),
        ((tmp_path / "no", target), "cannot open"),
    ):
        assert main(["batch", SMOL, *map(str, paths)]) == 1
        assert cause in capsys.readouterr().err
    assert len(target.read_text().splitlines()) == 4


@pytest.mark.slow
def test_each_line_is_answered_once_though_servers_are_killed(url, tmp_path):
    settings = ("executor.pause=0.05", "server.batch_concurrency=8", f"store.url={url}")
    arguments = (SMOL, *SCRIPTED, *(x for each in settings for x in ("--set", each)))
    batch, done, chance = None, 0, random.Random(0)
    for _ in range(2):
        with launched(tmp_path, *arguments) as server:
            batch = batch or submit(server, numbered(600))
            done += chance.randint(50, 150)
            wait_for(lambda: retrieve(server, batch).request_counts.completed > done)  # noqa: B023
            assert retrieve(server, batch).status == "in_progress"
            server.process.kill()
    (second := tmp_path / "second").mkdir()
    with launched(tmp_path, *arguments), launched(second, *arguments) as two:
        assert ids(finished(two, batch)[1]) == list(map(str, range(600)))
