"""A Responses socket through the SDK, whose every event must fit the SDK's strict types."""

import json
from contextlib import contextmanager

from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter
from websockets.sync.client import connect

_EVENT = TypeAdapter(ResponsesServerEvent)
FINAL = ("response.completed", "response.incomplete", "response.failed", "error")


class Client:
    def __init__(self, send, receive):
        self.send, self._receive = send, receive

    def next(self):
        _EVENT.validate_json(frame := self._receive(), strict=True)
        return json.loads(frame)

    def until(self, *kinds):
        events = [self.next()]
        while events[-1]["type"] not in (kinds or FINAL):
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.next())
        return events

    def create(self, **fields):
        self.send({"type": "response.create", "store": False} | fields)

    def begin(self, **fields):
        """Returns the id of a response that is under way."""
        self.create(**fields)
        return self.until("response.created")[-1]["response"]["id"]

    def respond(self, **fields):
        self.create(**fields)
        last = self.until()[-1]
        assert last["type"] == "response.completed", last
        return last["response"]

    def refusal(self, **fields):
        self.create(**fields)
        (event,) = self.until()
        assert event["type"] == "error"
        return event["error"] | {"status": event["status"]}


@contextmanager
def opened(server, key="none"):
    with server.client.with_options(api_key=key).responses.connect() as connection:
        yield Client(connection.send, connection.recv_bytes)


def bare(server, path="/v1/responses", **options):
    """For what the SDK would not send."""
    return connect(server.url.replace("http", "ws") + path, proxy=None, **options)


def client_of(socket):
    return Client(lambda event: socket.send(json.dumps(event)), lambda: socket.recv(30))
