"""`response.steer`: what a user says while a response is under way."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.apis.http.limits import Limits
from tokenlane.apis.openai.responses.items import read_items
from tokenlane.apis.openai.responses.pairing import OUTPUT_TYPES
from tokenlane.apis.openai.responses.socket.frames import as_items
from tokenlane.pipeline.json_object import Json

_FIELDS = {"type", "previous_response_id", "input"}
_ENDS = tuple("\n.!?\u3002\uff01\uff1f")


@dataclass(frozen=True)
class Steer:
    """One submission. `size` is that of its frame."""

    target: Any
    input: Any
    size: int
    id: str = field(default_factory=lambda: f"steer_{secrets.token_hex(20)}")

    def accepted(self) -> Json:
        steer = {"id": self.id, "previous_response_id": self.target}
        return {"type": "response.steer.accepted", "steer": steer}

    def pending(self, required: list[Json]) -> Json:
        waits = {"reason": "waiting_for_required_input", "required_input": required}
        return self.accepted() | {"type": "response.steer.pending", **waits}

    def failed(self, code: str, message: str, *, accepted: bool = True) -> Json:
        steer = {"previous_response_id": self.target, "input": self.input}
        return {
            "type": "response.steer.failed",
            "steer": steer | ({"id": self.id} if accepted else {}),
            "error": {"type": "invalid_request_error", "code": code, "message": message},
        }


def check_steer(fields: Json, limits: Limits) -> None:
    for name in sorted(fields.keys() - _FIELDS):
        raise unsupported(name[:60], "steering takes only `previous_response_id` and `input`")
    convert(fields.get("previous_response_id"), str, "previous_response_id")
    given = convert(as_items(fields.get("input")), list[dict[str, Any]], "input")
    limits.check("messages", len(given), "input")
    read = read_items(given)
    if not read or any((item["type"], item.get("role")) != ("message", "user") for item in read):
        raise invalid("input", "steering takes one or more user messages")


def with_steers(given: Any, steers: Sequence[Steer]) -> Any:
    """They go first, but after any results, which templates want right behind their calls."""
    if not isinstance(items := as_items(given), list):
        return given
    results = [isinstance(x, dict) and x.get("type") in OUTPUT_TYPES.values() for x in items]
    place = [*results, False].index(False)
    said = [item for steer in steers for item in as_items(steer.input)]
    return [*items[:place], *said, *items[place:]]


def required_input(output: Sequence[Json]) -> list[Json]:
    """The results that a response waits for, without their contents."""
    return [
        {"type": OUTPUT_TYPES[call["type"]], "call_id": call["call_id"]}
        | ({"name": call["name"]} if call["type"] == "function_call" else {})
        | ({"execution": "client"} if call["type"] == "tool_search_call" else {})
        for call in output
        if call["type"] in OUTPUT_TYPES and call["status"] == "completed"
    ]


def ends_a_sentence(text: str) -> bool:
    return text.rstrip(" ").endswith(_ENDS)
