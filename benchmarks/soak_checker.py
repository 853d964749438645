"""Reads replies strictly, and judges errors: each needs its API's shape, and a cause."""

import json
import math
from dataclasses import dataclass


class Wrong(Exception):
    """The server did what it never may."""


class Failed(Exception):
    """A well-formed error. In a stream it has no status."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


def same(got: object, expected: object, what: str) -> None:
    if got != expected:
        raise Wrong(f"{what}: got {got!r:.300}, not {expected!r:.300}")


def error_in(body: dict, status: int | None, *, anthropic: bool = False) -> Failed:
    error = body.get("error") or {}
    fields = {"type", "message"} if anthropic else {"type", "message", "param", "code"}
    if not (fields <= error.keys() and error["message"]):
        raise Wrong(f"an error of the wrong shape, with status {status}: {body}")
    if anthropic:
        same(body.get("type"), "error", "the type of an error")
    blames_client = error["type"] not in ("server_error", "api_error", "overloaded_error")
    same(blames_client, (status or 500) < 500, f"whether {body} blames the client")
    return Failed(status, error["message"])


def events_in(stream: str) -> list:
    if not stream.endswith("\n\n"):
        raise Wrong(f"a stream ends within an event: {stream[-200:]!r}")
    data = (line[6:] for line in stream.split("\n") if line.startswith("data: "))
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def choices_of(documents: list) -> tuple[list[str], dict]:
    """The texts and usage of Chat or Completions: of one body, or of a stream's chunks."""
    texts, ended = {}, []
    for document in documents:
        if "error" in document:
            raise error_in(document, None)
        same(document["id"], documents[0]["id"], "a chunk's id")
        for choice in document["choices"]:
            index, part = choice["index"], choice.get("delta") or choice.get("message") or {}
            same(index in ended, False, "a choice goes on after its end")
            texts[index] = texts.get(index, "") + (part.get("content") or choice.get("text", ""))
            ended += [index] * bool(choice.get("finish_reason"))
    same(sorted(ended), list(range(len(texts))), "the choices that ended")
    return [texts[index] for index in sorted(texts)], documents[-1]["usage"]


def text_of(response: dict) -> str:
    if response["status"] == "failed":
        raise Failed(None, response["error"]["message"])
    same(response["status"] in ("completed", "incomplete"), True, "a response has ended")
    return "".join(part["text"] for item in response["output"] for part in item["content"])


def response_of(events: list[dict]) -> dict:
    """The response that a stream or a socket ends with, if its events tell the same."""
    for event in events:
        if event["type"] == "error":
            raise error_in(event, event.get("status"))
    same([x["sequence_number"] for x in events], list(range(len(events))), "sequence numbers")
    response = events[-1]["response"]
    same(events[0]["response"]["id"], response["id"], "the id at a stream's start")
    deltas = (x["delta"] for x in events if x["type"] == "response.output_text.delta")
    same(text_of(response), "".join(deltas), "the text that the deltas add up to")
    return response


def message_of(events: list[dict]) -> tuple[str, dict]:
    """The text and usage of an Anthropic stream."""
    if events[-1]["type"] == "error":
        raise error_in(events[-1], None, anthropic=True)
    kinds = [x["type"] for x in events if x["type"] not in ("ping", "content_block_delta")]
    block = ["content_block_start", "content_block_stop"]
    same(kinds, ["message_start", *block, "message_delta", "message_stop"], "a message's events")
    text = "".join(x["delta"]["text"] for x in events if x["type"] == "content_block_delta")
    return text, events[0]["message"]["usage"] | events[-2]["usage"]


@dataclass
class Outage:
    """From a kill until the server has made up for it."""

    kind: str  # "engine" or "pool"
    ended: float = math.inf
    engine: str | None = None  # known from the first request that it fails
    victims: int = 0

    def explains(self, failure: Failed, engine: str | None, asked_at: float) -> bool:
        """An engine's death fails only its own models, and a pool process's only one request."""
        if asked_at > self.ended:
            return False
        if self.kind == "pool":
            fits = failure.status in (500, None) and "prepared" in failure.message
            fits = fits and not self.victims
        else:
            fits = failure.status in (503, None) and "engine" in failure.message
            fits = fits and engine is not None and self.engine in (None, engine)
        if fits:
            self.engine, self.victims = engine, self.victims + 1
        return fits
