"""A reply's events as content blocks, and as the stream events that add up to those."""

from collections.abc import Collection

import msgspec

from tokenlane.apis.anthropic.signatures import sign
from tokenlane.apis.anthropic.tool_input import ToolInput
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.pipeline.events import (
    Citation,
    Event,
    Finished,
    Reasoning,
    Refusal,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from tokenlane.pipeline.json_object import Json

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_QUIET_EVENTS = 32  # After so many that were held back, an empty delta shows that work goes on.


class BlockWriter:
    """One block is open at a time. `content` holds those that are closed."""

    def __init__(self, eager_tools: Collection[str], sealer: Sealer | None) -> None:
        """With a sealer, thinking is not shown, and goes into its block's signature."""
        self.content: list[Json] = []
        self._eager_tools, self._sealer = eager_tools, sealer
        self._block: Json = {}
        self._pieces: list[str] = []
        self._input: ToolInput | None = None
        self._after_call: list[Event] = []  # A plugin may put text amid a call's arguments.
        self._answer: list[str] = []
        self._citations: list[Citation] = []
        self._quiet = 0
        self._written: list[Json] = []

    def feed(self, events: list[Event]) -> list[Json]:
        for event in events:
            self._feed(event)
        written, self._written = self._written, []
        return written

    def _feed(self, event: Event) -> None:
        if self._input and isinstance(event, Text | Reasoning | Refusal):
            self._after_call.append(event)
            return
        match event:
            case Text() | Refusal() if event.text:
                self._enter({"type": "text", "text": ""})
                self._add(event.text)
                self._answer.append(event.text)
            case Reasoning() if event.text:
                self._enter({"type": "thinking", "thinking": "", "signature": ""})
                self._add(event.text, shown=not self._sealer)
            case ToolCallStart():
                self._end_call()
                self._enter({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
                self._input = ToolInput(eager=event.name in self._eager_tools)
            case ToolCallArguments() if self._input:
                self._add(self._input.feed(event.text))
            case ToolCallEnd():
                self._end_call()
            case Citation():
                self._citations.append(event)
            case Finished():
                self._end_call()
                if self._citations:
                    self._enter({"type": "text", "text": ""})
                self._close()

    def _enter(self, empty: Json) -> None:
        if self._block.get("type") != empty["type"]:
            self._close()
            self._block = dict(empty)
            self._write("content_block_start", content_block=empty)

    def _add(self, piece: str, *, shown: bool = True) -> None:
        self._pieces.append(piece)
        self._quiet += 1
        if (shown and piece) or self._quiet == _QUIET_EVENTS:
            kind, key = _DELTAS[self._block["type"]]
            delta = {key: piece} if shown else {key: "", "estimated_tokens": self._quiet}
            self._write_delta(type=kind, **delta)
            self._quiet = 0

    def _end_call(self) -> None:
        if self._input:
            self._add(self._input.close())
            self._close()
            waiting, self._after_call, self._input = self._after_call, [], None
            for event in waiting:
                self._feed(event)

    def _close(self) -> None:
        if not (block := self._block):
            return
        whole = "".join(self._pieces)
        if block["type"] == "tool_use":
            block["input"] = msgspec.Raw(whole)
        elif block["type"] == "thinking":
            signature = sign(whole, self._sealer)
            block |= {"thinking": "" if self._sealer else whole, "signature": signature}
            self._write_delta(type="signature_delta", signature=signature)
        else:
            block["text"] = whole
            for citation in self._take_citations():
                block.setdefault("citations", []).append(citation)
                self._write_delta(type="citations_delta", citation=citation)
        self._write("content_block_stop")
        self.content.append(block)
        self._block, self._pieces, self._quiet = {}, [], 0

    def _take_citations(self) -> list[Json]:
        """The SDKs' only kind that has a URL."""
        taken, self._citations = self._citations, []
        answer = "".join(self._answer) if taken else ""
        return [
            {
                "type": "web_search_result_location",
                "url": each.url,
                "title": each.title,
                "cited_text": answer[each.start : each.end],
                "encrypted_index": "",
            }
            for each in taken
        ]

    def _write_delta(self, **delta: object) -> None:
        self._write("content_block_delta", delta=delta)

    def _write(self, kind: str, **fields: object) -> None:
        self._written.append({"type": kind, "index": len(self.content), **fields})
