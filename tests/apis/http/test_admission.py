"""Admission on its own, in front of a bare ASGI app and with a dialect that is not OpenAI's."""

import asyncio
import base64
import json

import pytest

from tokenlane.apis.app import dialect_for
from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.http.dialect import Dialect
from tokenlane.apis.http.replies import respond_with_stream
from tokenlane.apis.http.settings import HttpSettings
from tokenlane.apis.observability.metrics import Metrics
from tokenlane.pipeline.errors import RequestError


class Terse(Dialect):
    key_hint, challenge, stream_end = "`pass: KEY`", b"Pass", b"over"

    def offered_keys(self, method, headers):
        return [headers.get(b"pass", b"")]

    def error_body(self, error):
        return {"no": str(error)}


async def accept(scope, receive, send):
    await send({"type": "websocket.accept"})


def sent(app, dialects, headers, **scope):
    """The messages that a connection gets."""
    messages = []

    async def send(message):
        messages.append(message)

    admission = AdmissionMiddleware(
        app, dialects, [], HttpSettings(api_keys=["key"]), Metrics([]), b"secret", None
    )
    scope = {"path": "/v1/socket", "headers": list(headers.items())} | scope
    asyncio.run(admission(scope, lambda: asyncio.Event().wait(), send))
    return messages


@pytest.mark.parametrize(
    ("headers", "path", "answer"),
    [
        ({b"authorization": b"Bearer key"}, "/v1/socket", "websocket.accept"),
        ({b"x-api-key": b"key"}, "/v1/socket", "websocket.accept"),
        ({}, "/v1/socket", "websocket.close"),
        ({}, "/health", "websocket.close"),
        ({b"authorization": b"Bearer other"}, "/v1/socket", "websocket.close"),
        ({b"authorization": b"Basic " + base64.b64encode(b":key")}, "/", "websocket.close"),
    ],
)
def test_a_socket_needs_a_key(headers, path, answer):
    (message,) = sent(accept, dialect_for, headers, type="websocket", path=path)
    assert message["type"] == answer


def test_a_socket_is_told_why_where_the_server_allows_it():
    extensions = {"websocket.http.response": {}}
    start, body = sent(accept, dialect_for, {}, type="websocket", extensions=extensions)
    assert (start["type"], start["status"]) == ("websocket.http.response.start", 401)
    assert json.loads(body["body"])["error"]["code"] == "invalid_api_key"


def test_a_dialect_reads_the_key_words_the_errors_and_ends_the_stream():
    class Failing:
        async def stream(self):
            yield b"one "
            raise RequestError("Broken.")

        def failure(self, error):
            return json.dumps(error).encode()

    def ask(headers):
        app = respond_with_stream(Failing())
        start, *parts = sent(app, lambda path: Terse(), headers, type="http", method="POST")
        return start, b"".join(part["body"] for part in parts)

    start, body = ask({b"authorization": b"Bearer key"})
    assert (start["status"], dict(start["headers"])[b"www-authenticate"]) == (401, b"Pass")
    assert json.loads(body) == {"no": "A valid API key is needed, as `pass: KEY`."}
    assert ask({b"pass": b"key"})[1] == b'one \n\n{"no": "Broken."}over'  # Half an event is closed.
