"""Pipeline events as a response's output items, and as its numbered stream events."""

import secrets
import time
from typing import Any

from tokenlane.apis.http.long_json import ArrayBuilder
from tokenlane.apis.http.surrogates import decode_json
from tokenlane.apis.openai.common.annotations import plugin_data, url_citation
from tokenlane.apis.openai.common.logprobs import token_entries
from tokenlane.apis.openai.responses.custom_input import CustomInput
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.apis.openai.responses.tools import SEARCH, Origin
from tokenlane.apis.openai.settings import ReasoningEvents
from tokenlane.pipeline.events import (
    Annotation,
    Citation,
    Event,
    Finished,
    Reasoning,
    Refusal,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from tokenlane.pipeline.json_object import Json

_CUT = {"length": "max_output_tokens", "content_filter": "content_filter"}


def usage_object(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def failure_events(response: Json, error: Json, number: int) -> list[Json]:
    """Of the forms that we tried, only this gives every client the message."""
    flat = {key: error[key] for key in ("code", "message", "param")}
    return [
        {"type": "error", "sequence_number": number, **flat, "error": error},
        {"type": "response.failed", "sequence_number": number + 1, "response": response},
    ]


class ResponseWriter:
    """An item stays open until the next begins: only the finish reason says if it is whole."""

    def __init__(self, job: ResponseJob, sealer: Sealer, reasoning_events: ReasoningEvents) -> None:
        self.response = job.blank_response()
        self._job, self._sealer = job, sealer
        self._reasoning = "reasoning_text" if reasoning_events == "openai" else "reasoning"
        self._events: list[Json] = []
        self._number = 0
        self._output: list[Json] = []
        self._item: Json = {}  # the open one, as it was when it began
        self._pieces: list[str] = []
        self._logprobs = ArrayBuilder()
        self._custom = CustomInput()
        self._part = ""  # the type of the open message's one part
        self._written = 0  # characters in the messages before it
        self._texts: list[tuple[int, int]] = []  # closed messages: place in the output, and offset
        self._interrupting: list[Event] | None = None  # what has come in the middle of a call
        self._citations: list[Citation] = []  # that wait for a message's end
        self._annotations: list[Annotation] = []

    def take(self) -> list[Json]:
        """The stream events since the last call."""
        events, self._events = self._events, []
        return events

    def begin(self) -> None:
        self._emit("created", response=self.response)
        if self.response["status"] == "queued":
            self._emit("queued", response=self.response)
        self.response = self.response | {"status": "in_progress"}
        self._emit("in_progress", response=self.response)

    def feed(self, event: Event) -> None:
        if self._interrupting is not None and isinstance(
            event, ToolCallEnd | ToolCallStart | Finished
        ):
            held, self._interrupting = self._interrupting, None
            for each in held:
                self.feed(each)
        match event:
            case Text() | Reasoning() | Refusal() if self._interrupting is not None:
                self._interrupting.append(event)
            case Text() if event.text:
                if self._part != "output_text":
                    self._open_message(_text_part("", [], []))
                entries = token_entries(self._job.model.info.vocabulary, event.tokens)
                logprobs = self._logprobs.extend(entries)
                self._pieces.append(event.text)
                self._emit_item(
                    "output_text.delta", content_index=0, delta=event.text, logprobs=logprobs
                )
            case Reasoning() if event.text:
                if self._item.get("type") != "reasoning":
                    self._open_reasoning()
                self._pieces.append(event.text)
                self._emit_item(f"{self._reasoning}.delta", content_index=0, delta=event.text)
                if self._job.body.wants_summary:
                    self._emit_item(
                        "reasoning_summary_text.delta", summary_index=0, delta=event.text
                    )
            case Refusal() if event.text:
                if self._part != "refusal":
                    self._open_message({"type": "refusal", "refusal": ""})
                self._pieces.append(event.text)
                self._emit_item("refusal.delta", content_index=0, delta=event.text)
            case Citation():
                self._citations.append(event)
            case Annotation():
                self._annotations.append(event)
            case ToolCallStart():
                self._open_call(event)
                self._interrupting = []
            case ToolCallArguments() if self._item["type"] == "tool_search_call":
                self._pieces.append(event.text)  # It has no event for a fragment.
            case ToolCallArguments():
                is_custom = self._item["type"] == "custom_tool_call"
                self._add_arguments(self._custom.feed(event.text) if is_custom else event.text)
            case Finished():
                self._finish(event.usage, _CUT.get(event.reason))

    @property
    def has_calls(self) -> bool:
        return any("call_id" in item for item in (*self._output, self._item))

    def cut_short(self, usage: Usage) -> None:
        """Ends it for a user who has steered it."""
        self._finish(usage, "steered")

    def discard_rest(self, usage: Usage) -> None:
        """Ends it with the items that are whole, for a client that has interrupted it."""
        self._item, self._part, self._citations = {}, "", []
        self._finish(usage, "interrupted", may_be_empty=True)

    def announce(self) -> None:
        """The final event. It is separate so that the response can be stored first."""
        self._emit(self.response["status"], response=self.response)

    def fail(self, error: Json) -> None:
        if self.response["status"] != "in_progress":  # It could not be stored: unsay its end.
            self._number -= len(self.take())
        # The SDK knows only a few codes here. The `error` event has the exact one.
        cause = {"code": "server_error", "message": error["message"]}
        failed = {
            "status": "failed",
            "error": cause,
            "output": list(self._output),
            "completed_at": None,
        }
        self.response = self.response | failed
        self._events += failure_events(self.response, error, self._number)

    def _finish(self, usage: Usage, cut: str | None, *, may_be_empty: bool = False) -> None:
        no_text = not self._texts and self._part != "output_text"
        if not (self._item or self._output or may_be_empty) or (self._citations and no_text):
            self._open_message(_text_part("", [], []))
        self._close(status := "incomplete" if cut else "completed", last=True)
        for citation in self._citations:
            self._cite_late(citation)
        self.response = self.response | {
            "status": status,
            "output": self._output,
            "usage": usage_object(usage),
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": cut} if cut else None,
            **plugin_data(self._annotations),
        }

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._events.append({"type": f"response.{name}", "sequence_number": self._number, **fields})
        self._number += 1

    def _emit_item(self, name: str, /, **fields: Any) -> None:
        self._emit(name, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _open(self, prefix: str, kind: str, **fields: Any) -> None:
        self._close("completed")
        self._item = {
            "id": f"{prefix}_{secrets.token_hex(20)}",
            "type": kind,
            "status": "in_progress",
            **fields,
        }
        self._emit("output_item.added", output_index=len(self._output), item=self._item)

    def _open_message(self, part: Json) -> None:
        self._open("msg", "message", role="assistant", content=[])
        self._part = part["type"]
        self._emit_item("content_part.added", content_index=0, part=part)

    def _open_reasoning(self) -> None:
        self._open("rs", "reasoning", summary=[], content=[])
        self._emit_item(
            "content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""}
        )
        if self._job.body.wants_summary:
            part = {"type": "summary_text", "text": ""}
            self._emit_item("reasoning_summary_part.added", summary_index=0, part=part)

    def _open_call(self, start: ToolCallStart) -> None:
        origin = self._job.tools.origins.get(start.name, Origin(start.name, None, "function"))
        named = {"call_id": start.id, "name": origin.name}
        named |= {"namespace": origin.namespace} if origin.namespace else {}
        if origin.type == SEARCH:
            self._open(
                "tsc", "tool_search_call", call_id=start.id, execution="client", arguments={}
            )
        elif origin.type == "custom":
            self._open("ctc", "custom_tool_call", **named, input="")
            self._custom = CustomInput()
        else:
            self._open("fc", "function_call", **named, arguments="")

    def _add_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            name = (
                "function_call_arguments" if "arguments" in self._item else "custom_tool_call_input"
            )
            self._emit_item(f"{name}.delta", delta=text)

    def _close(self, status: str, *, last: bool = False) -> None:
        if not (kind := self._item.get("type")):
            return
        if kind == "custom_tool_call":
            self._add_arguments(self._custom.flush())
        text = "".join(self._pieces)
        done: Json
        if kind == "message":
            part = (
                self._close_refusal(text)
                if self._part == "refusal"
                else self._close_text(text, last)
            )
            self._emit_item("content_part.done", content_index=0, part=part)
            done = {"content": [part]}
        elif kind == "reasoning":
            done = self._close_reasoning(text)
        elif kind == "function_call":
            done = {"arguments": text}
            self._emit_item("function_call_arguments.done", name=self._item["name"], **done)
        elif kind == "tool_search_call":
            done = {"arguments": _decoded(text)}
        else:
            done = {"input": text}
            self._emit_item("custom_tool_call_input.done", **done)
        self._add_output(self._item | done | {"status": status})
        self._item, self._pieces, self._logprobs, self._part = {}, [], ArrayBuilder(), ""

    def _add_output(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _close_text(self, text: str, last: bool) -> Json:
        """A citation belongs to the message in which it starts."""
        begin, self._written = self._written, self._written + len(text)
        self._texts.append((len(self._output), begin))
        waiting, self._citations, cited = self._citations, [], list[Json]()
        for citation in waiting:
            if citation.start >= begin and (last or citation.start < self._written):
                cited.append(_cited(citation, text, begin))
            else:
                self._citations.append(citation)
        for index, each in enumerate(cited):
            self._emit_item(
                "output_text.annotation.added",
                content_index=0,
                annotation_index=index,
                annotation=each,
            )
        logprobs = self._logprobs.built()
        self._emit_item("output_text.done", content_index=0, text=text, logprobs=logprobs)
        return _text_part(text, cited, logprobs)

    def _cite_late(self, citation: Citation) -> None:
        """Its message has been sent, so only the final response can have it."""
        begun = [each for each in self._texts if each[1] <= citation.start]
        place, begin = (begun or self._texts[:1])[-1]
        (part,) = self._output[place]["content"]
        cited = [*part["annotations"], _cited(citation, part["text"], begin)]
        self._output[place] = self._output[place] | {"content": [part | {"annotations": cited}]}

    def _close_refusal(self, text: str) -> Json:
        self._emit_item("refusal.done", content_index=0, refusal=text)
        return {"type": "refusal", "refusal": text}

    def _close_reasoning(self, text: str) -> Json:
        body, part = self._job.body, {"type": "reasoning_text", "text": text}
        self._emit_item(f"{self._reasoning}.done", content_index=0, text=text)
        self._emit_item("content_part.done", content_index=0, part=part)
        done: Json = {"content": [part]}
        if body.wants_summary:  # Some clients show nothing else, so it is the reasoning itself.
            done["summary"] = [{"type": "summary_text", "text": text}]
            self._emit_item("reasoning_summary_text.done", summary_index=0, text=text)
            self._emit_item("reasoning_summary_part.done", summary_index=0, part=done["summary"][0])
        if not body.store or "reasoning.encrypted_content" in body.include:
            done["encrypted_content"] = self._sealer.seal("reasoning", text)
        return done


class WarmUpWriter(ResponseWriter):
    """Answers `generate: false` with no output, whatever middleware may say."""

    def feed(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._finish(event.usage, None, may_be_empty=True)


def _decoded(arguments: str) -> Any:
    try:
        return decode_json(arguments)
    except (ValueError, RecursionError):  # The token limit has cut them.
        return arguments


def _cited(citation: Citation, text: str, begin: int) -> Json:
    return {"type": "url_citation", **url_citation(citation, len(text), begin)}


def _text_part(text: str, citations: list[Json], logprobs: object) -> Json:
    return {"type": "output_text", "text": text, "annotations": citations, "logprobs": logprobs}
