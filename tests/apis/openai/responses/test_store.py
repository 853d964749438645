"""The response store, on SQLite and on PostgreSQL."""

import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
import sqlalchemy

from support.batches import finished, line, submit
from support.conversations import user
from support.paths import DATA
from support.postgres import sql
from support.responses import check_stream, events_of, last_prompt, respond, text_of
from support.servers import in_thread, launched, wait_for
from support.steered import EXECUTOR, HANG
from tokenlane.apis.openai.store import database, leases, migrations
from tokenlane.apis.openai.store.database import resolve_url
from tokenlane.deployment import StoreConfig
from tokenlane.pipeline.errors import ConfigError
from tokenlane.wiring import open_store


def status(server, response):
    reply = server.http.get(f"/v1/responses/{response['id']}")
    return reply.json()["status"] if reply.status_code == 200 else reply.status_code


def converse(server, turns, previous=None):
    responses = []
    for text in turns:
        responses.append(respond(server, input=text, previous_response_id=previous))
        previous = responses[-1]["id"]
    return responses


def test_a_conversation_alternates_between_two_servers(serve):
    with serve() as one, serve() as two:
        previous = None
        for index, server in enumerate([one, two, one, two]):
            previous = converse(server, [f"turn{index} \0"], previous)[0]["id"]
        assert [f"turn{index} \0" in last_prompt(one) for index in range(4)] == [True] * 4

        one.executor.script = ["<think>Secret.</think>Hi.", HANG]
        running = respond(one, input="a", background=True)
        assert two.client.responses.cancel(running["id"]).status == "cancelled"
        wait_for(lambda: one.executor.aborts)


def test_the_key_survives_a_restart_and_nothing_else_is_written(serve, url):
    with serve() as server:
        server.executor.script = ["<think>Secret.</think>Hi."]
        reasoning, message = respond(server, input="a", store=False)["output"]
    with serve(encryption_key="k" * 32) as server:
        respond(
            server, input=[user("a"), reasoning | {"content": []}, message, user("b")], store=False
        )
        assert "Secret." in last_prompt(server)
    assert [sql(url, f"SELECT count(*) FROM tokenlane_{t}") for t in ("items", "responses")] == [
        0,
        0,
    ]


def test_deleting_early_turns_spares_later_ones_and_the_last_frees_all(serve, url):
    with serve() as server:
        first, second, third = converse(server, ["one", "two", "three"])
        for early in (first, second):
            server.client.responses.delete(early["id"])
        assert (status(server, first), status(server, third)) == (404, "completed")
        (fourth,) = converse(server, ["four"], third["id"])
        assert "one<|im_end|>" in last_prompt(server)
        for late in (fourth, third):
            server.client.responses.delete(late["id"])
    assert sql(url, "SELECT count(*) FROM tokenlane_items") == 0


def test_expiry(serve, url):
    with serve() as server:
        old, new = converse(server, ["one", "two"])
        sql(url, f"UPDATE tokenlane_responses SET created_at = 1 WHERE id = '{old['id']}'")
        assert status(server, old) == 404
    with serve() as server:
        wait_for(lambda: sql(url, "SELECT count(*) FROM tokenlane_responses") == 1)
        converse(server, ["three"], new["id"])
        assert "one<|im_end|>" in last_prompt(server)


def test_the_oldest_go_when_it_is_full(serve, url):
    with serve(max_size="20KB") as server:
        responses = [respond(server, input=f"{index} " + "word " * 400) for index in range(20)]
        wait_for(lambda: status(server, responses[10]) == 404)
        assert status(server, responses[-1]) == "completed"


@pytest.mark.parametrize("resend", [False, True])
def test_space_is_linear_in_the_turns(serve, url, resend):
    sizes, history, previous = [], [], None
    with serve() as server:
        for turn in range(24):
            history.append(user(f"{turn:02} " + "word " * 100))
            fields = (
                {"input": history}
                if resend
                else {"input": history[-1:], "previous_response_id": previous}
            )
            response = respond(server, **fields)
            history, previous = history + response["output"], response["id"]
            sizes.append(int(sql(url, "SELECT sum(size) FROM tokenlane_items")))
    assert sizes[23] < 2.1 * sizes[11]


def test_many_at_once_share_a_history_while_it_is_deleted(serve):
    with serve() as one, serve() as two, ThreadPoolExecutor(8) as pool:

        def write_and_delete(index):
            server = (one, two)[index % 2]
            response = respond(server, input=[user("same"), user(f"own{index % 3}")])
            listed = server.client.responses.input_items.list(response["id"]).data
            server.client.responses.delete(response["id"])
            return len(listed)

        assert set(pool.map(write_and_delete, range(60))) == {2}


def test_a_store_that_cannot_be_written_is_no_success(serve, url):
    with serve() as server:
        sql(url, "ALTER TABLE tokenlane_responses RENAME TO elsewhere")
        reply = server.http.post("/v1/responses", json={"input": "a"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "store_unavailable")
        events = events_of(server.http.post("/v1/responses", json={"input": "a", "stream": True}))
        assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert text_of(respond(server, input="a", store=False)) == "Hello."


def test_kill_9_loses_nothing_that_was_promised(serve, url, smol, tmp_path):
    models = [
        {"source": str(smol.folder), "name": name, "executor": EXECUTOR | {"hang": name == "stuck"}}
        for name in ("m", "stuck")
    ]
    (tmp_path / "d.yaml").write_text(json.dumps({"store": {"url": url}, "models": models}))
    promised = []

    def keep_writing(server):
        previous = None
        with suppress(httpx.TransportError):
            for _ in range(500):
                promised.append(
                    response := respond(server, model="m", input="a", previous_response_id=previous)
                )
                previous = response["id"]

    with (
        launched(tmp_path, "-c", "d.yaml") as doomed,
        serve() as other,
        ThreadPoolExecutor() as pool,
    ):
        running = respond(doomed, model="stuck", input="a", background=True)
        writers = [pool.submit(keep_writing, doomed) for _ in range(4)]
        wait_for(lambda: len(promised) > 30)
        with serve() as newcomer:  # Its start must not fail work that is alive.
            assert status(newcomer, running) == "in_progress"
        doomed.process.kill()
        assert [writer.result() for writer in writers] == [None] * 4
        for response in promised:
            assert other.http.get(f"/v1/responses/{response['id']}").json() == response
        followed = other.http.get(f"/v1/responses/{running['id']}", params={"stream": "true"})
        assert "has stopped" in check_stream(events_of(followed))["error"]["message"]
        assert status(other, running) == "failed"


@pytest.fixture
def statements():
    """The first word of each that any store runs."""

    def note(connection, cursor, statement, *_):
        seen.append(statement.split()[0])

    seen = []
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", note)
    yield seen
    sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", note)


def test_waiting_responses_write_only_to_renew_their_leases(serve, url, statements, monkeypatch):
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 1e6)
    with serve() as server:
        server.executor.script = [HANG]
        waiting = [respond(server, input="a", background=True) for _ in range(3)]
        wait_for(lambda: all(status(server, each) == "in_progress" for each in waiting))
        statements.clear()
        wait_for(lambda: statements.count("SELECT") >= 3)  # It looks for cancellations.
        assert not {"UPDATE", "INSERT"}.intersection(statements)

        sql(url, "UPDATE tokenlane_responses SET lease_until = 1")
        assert status(server, waiting[0]) == "in_progress"  # Its own server knows better.
        monkeypatch.setattr(leases, "_RENEW_SECONDS", 0)
        with serve() as other:
            assert status(other, waiting[0]) == "in_progress"
        wait_for(lambda: sql(url, "SELECT min(lease_until) FROM tokenlane_responses") > 1)
        for each in waiting:
            server.client.responses.cancel(each["id"])
        wait_for(lambda: server.executor.aborts == 3)


def test_a_response_outlasts_a_lock_that_outlasts_its_lease(
    thinking_model, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(database, "_WAIT_SECONDS", 0.05)
    file, executor = tmp_path / "store.db", thinking_model.executor
    executor.reset()
    store = {"url": f"sqlite:///{file}"}
    with (
        in_thread(thinking_model, store=store) as one,
        in_thread(thinking_model, store=store) as two,
    ):
        executor.script, executor.pause = ["word " * 40], 0.02
        running = respond(one, input="a", background=True)
        with closing(sqlite3.connect(file, isolation_level=None)) as lock:
            lock.executescript(
                "BEGIN IMMEDIATE; UPDATE tokenlane_responses SET lease_until = 1; COMMIT;"
                "BEGIN IMMEDIATE;"
            )
            wait_for(lambda: caplog.text.count("database is locked") >= 2)
            assert {status(one, running), status(two, running)} <= {"queued", "in_progress"}
        followed = two.http.get(f"/v1/responses/{running['id']}", params={"stream": "true"})
        final = check_stream(events_of(followed))
        assert (final["status"], text_of(final)) == ("completed", "word " * 40)


def test_version_1_gains_owners(serve, url):
    with serve() as server:
        old = respond(server, input="Hi")
    for table in ("items", "responses"):
        sql(url, f"ALTER TABLE tokenlane_{table} DROP COLUMN owner")
    sql(url, "UPDATE tokenlane_settings SET version = 1")
    with serve() as server:
        assert status(server, converse(server, ["More"], old["id"])[0]) == "completed"


def test_migrations_run_in_order_and_a_newer_store_is_refused(url, monkeypatch):
    config, ran = StoreConfig(url=url), []
    open_store(config).close()
    with monkeypatch.context() as patch:
        patch.setattr(
            migrations,
            "MIGRATIONS",
            [*migrations.MIGRATIONS, lambda _: ran.append(1), lambda _: ran.append(2)],
        )
        for _ in range(2):
            open_store(config).close()
    assert ran == [1, 2]
    with pytest.raises(ConfigError, match="knows only up to"):
        open_store(config)


def test_an_sqlite_without_returning_is_refused_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(ConfigError, match=r"^.*needs SQLite 3\.35 or later.* has 3\.34\.1.*$"):
        open_store(StoreConfig(url=f"sqlite:///{tmp_path}/store.db"))
    assert not list(tmp_path.iterdir())


def restore(url, version):
    """A store that a release wrote. PostgreSQL gets that release's tables, and the same rows."""
    script, resolved = (DATA / f"store_v{version}.sql").read_text(), resolve_url(url)
    if resolved.drivername == "sqlite":
        Path(resolved.database).parent.mkdir()
        with closing(sqlite3.connect(resolved.database)) as connection:
            connection.executescript(script)
        return
    sql(url, (DATA / f"store_v{version}_postgresql.sql").read_text())
    engine = sqlalchemy.create_engine(resolved, poolclass=sqlalchemy.NullPool)
    (tables := sqlalchemy.MetaData()).reflect(engine)
    with closing(sqlite3.connect(":memory:")) as source, engine.begin() as target:
        source.executescript(script)
        source.row_factory = sqlite3.Row
        for table in tables.sorted_tables:
            rows = source.execute(f"SELECT * FROM {table.name} ORDER BY rowid")
            target.execute(table.insert(), list(map(dict, rows)))


def use_the_newest_tables(server):
    conversation = server.client.conversations.create(items=[user("a")])
    respond(server, input="b", conversation=conversation.id)
    assert len(finished(server, submit(server, [line("a")]))[1]) == 1


def test_a_store_of_version_1_opens_whole(thinking_model, url):
    restore(url, 1)
    expected = json.loads((DATA / "store_v1.json").read_text())
    thinking_model.executor.reset()
    with in_thread(thinking_model, store={"url": url, "max_age_days": 1e6}) as server:
        use_the_newest_tables(server)
        for response in expected:
            assert server.http.get(f"/v1/responses/{response['id']}").json() == response
        streamed = server.http.get(f"/v1/responses/{expected[-1]['id']}", params={"stream": "true"})
        assert check_stream(events_of(streamed)) == expected[-1]
        reasoning, message = expected[0]["output"]
        respond(server, input=[user("a"), reasoning | {"content": []}, message, user("b")])
        assert "Old thought." in last_prompt(server)


def test_a_store_of_version_2_opens_whole(thinking_model, url):
    restore(url, 2)
    expected = json.loads((DATA / "store_v2.json").read_text())
    store = {"url": url, "max_age_days": 1e6}
    thinking_model.executor.reset()
    with in_thread(thinking_model, store=store, api_keys=list(expected)) as server:
        for key, saved in expected.items():
            server.http.headers["authorization"] = f"Bearer {key}"
            for response, items in saved:
                at = f"/v1/responses/{response['id']}"
                assert server.http.get(at).json() == response
                assert server.http.get(f"{at}/input_items").json() == items
                other = {"authorization": f"Bearer {(expected.keys() - {key}).pop()}"}
                assert server.http.get(at, headers=other).status_code == 404
        assert check_stream(events_of(server.http.get(at, params={"stream": "true"}))) == response

        server.http.headers["authorization"], server.client.api_key = "Bearer key-a", "key-a"
        use_the_newest_tables(server)
        (first, _), (second, _) = expected["key-a"]
        respond(server, input="Third?", previous_response_id=second["id"])
        assert re.findall(r"First|Größe 帆|low tide|Third", last_prompt(server)) == [
            "First",
            "Größe 帆",
            "low tide",
            "Third",
        ]
        reasoning, message = first["output"]
        respond(server, input=[user("a"), reasoning | {"content": []}, message, user("b")])
        assert "Old thought." in last_prompt(server)


def test_reads_go_on_while_writers_wait(thinking_model, tmp_path):
    file, executor = tmp_path / "store.db", thinking_model.executor
    executor.reset()
    with in_thread(thinking_model, store={"url": f"sqlite:///{file}"}) as server:
        first = respond(server, input="Hi")
        with ThreadPoolExecutor(6) as pool, closing(sqlite3.connect(file)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            waiting = [pool.submit(respond, server, input="Ho") for _ in range(6)]
            wait_for(lambda: len(executor.requests) == 7)
            assert status(server, first) == "completed"
            assert not any(each.done() for each in waiting)
        assert [each.result()["status"] for each in waiting] == ["completed"] * 6
