"""API keys, what each may see, and CORS."""

import base64
import sqlite3
from contextlib import closing

import openai
import pytest

from support.conversations import user
from support.models import served
from support.paths import DATA
from support.servers import in_thread
from support.steered import EXECUTOR

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(smol, tmp_path_factory):
    """Its store was begun by version 1, before there were keys."""
    file = tmp_path_factory.mktemp("store") / "old.db"
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript((DATA / "store_v1.sql").read_text())
        (old,) = connection.execute(
            "SELECT id FROM tokenlane_responses ORDER BY created_at"
        ).fetchone()
    store, model = (
        {"url": f"sqlite:///{file}", "max_age_days": 1e6},
        served(smol, executor=EXECUTOR),
    )
    with in_thread(
        model, store=store, api_keys=["key-a", "key-b"], cors_origins=[ORIGIN]
    ) as server:
        server.a, server.b = (server.client.with_options(api_key=f"key-{x}") for x in "ab")
        server.old, server.file = old, file
        yield server


def test_every_route_but_health_needs_a_key(guarded):
    paths = guarded.http.get("/openapi.json", headers={"x-api-key": "key-b"}).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [
        ("get", "/inspect"),
        ("post", "/inspect/generate"),
        ("get", "/nowhere"),
        ("get", "/health/../metrics"),
    ]
    for method, path in routes:
        for headers in ({}, {"authorization": "Bearer key-"}, {"authorization": "Basic !"}):
            status = guarded.http.request(method, path, headers=headers).status_code
            assert status == (200 if path == "/health" else 401), path
    with pytest.raises(openai.AuthenticationError) as refusal:
        guarded.client.with_options(api_key="wrong-key").models.list()
    assert "wrong-key" not in str(refusal.value)


def test_a_browser_gives_the_key_as_a_password_but_not_for_other_sites(guarded):
    assert guarded.http.get("/inspect").headers["www-authenticate"].startswith("Basic")
    basic = {"authorization": "Basic " + base64.b64encode(b":key-a").decode()}
    assert guarded.http.get("/inspect", headers=basic).status_code == 200
    for site, status in (("same-origin", 200), ("cross-site", 401)):
        reply = guarded.http.post(
            "/explain", json={"messages": [user("a")]}, headers=basic | {"sec-fetch-site": site}
        )
        assert reply.status_code == status


def test_one_key_cannot_touch_anothers_responses(guarded):
    a, b = guarded.a.responses, guarded.b.responses
    made = a.create(input="A secret.", background=True)
    made = list(a.retrieve(made.id, stream=True))[-1].response
    for touch in (
        b.retrieve,
        b.delete,
        b.cancel,
        b.input_items.list,
        lambda id: b.retrieve(id, stream=True),
    ):
        with pytest.raises(openai.NotFoundError):
            touch(made.id)
    with pytest.raises(openai.BadRequestError, match="not found"):
        b.create(input="More.", previous_response_id=made.id)
    same = b.create(input="A secret.")
    for item in (*made.output, *a.input_items.list(made.id)):
        reference = [{"type": "item_reference", "id": item.id}, user("More.")]
        assert a.create(input=reference).status == "completed"
        with pytest.raises(openai.APIStatusError):
            b.create(input=reference)
    a.delete(made.id)
    assert b.create(input="More.", previous_response_id=same.id).status == "completed"
    assert b"key-a" not in b"".join(file.read_bytes() for file in guarded.file.parent.iterdir())


def test_what_was_stored_without_a_key_still_opens(guarded):
    follower = guarded.a.responses.create(input="More.", previous_response_id=guarded.old)
    assert guarded.b.responses.retrieve(guarded.old).output
    with pytest.raises(openai.NotFoundError):
        guarded.b.responses.retrieve(follower.id)


def test_caches_are_salted_by_key_and_by_request(guarded):
    def salts(client, **fields):
        client.completions.create(model="", prompt="a", extra_body={"guided_regex": ".*", **fields})
        request = guarded.executor.requests[-1]
        assert request.constraint.cache_salt == request.cache_salt
        return request.cache_salt

    a, b = guarded.a, guarded.b
    assert salts(a) == salts(a)
    assert len({salts(a), salts(b), salts(a, cache_salt="x"), salts(b, cache_salt="x")}) == 4


def test_cors_is_off_unless_set(guarded, scripted):
    def allowed(server, origin):
        asking = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        first = server.http.options("/v1/completions", headers={"origin": origin} | asking)
        second = server.http.post("/v1/completions", headers={"origin": origin})
        return [reply.headers.get("access-control-allow-origin") for reply in (first, second)]

    assert allowed(guarded, ORIGIN) == [ORIGIN, ORIGIN]
    assert allowed(guarded, "https://other.example") == allowed(scripted, ORIGIN) == [None, None]
