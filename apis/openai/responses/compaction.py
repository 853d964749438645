"""Has the model sum up a conversation, to stand in for it from then on."""

import asyncio
import secrets
import time
from bisect import bisect_left
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from tokenlane.apis.openai.responses.items import read_items
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.apis.openai.responses.tools import FOUND_TOOLS
from tokenlane.apis.openai.responses.writer import ResponseWriter, usage_object
from tokenlane.apis.openai.settings import ReasoningEvents
from tokenlane.apis.openai.store.chains import Item
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import RequestError, ServerError
from tokenlane.pipeline.events import Event, Finished, Refusal
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import INSTRUCTING_ROLES, InputRequest, Message, OutputOptions
from tokenlane.pipeline.truncation import fits

_ASK = (
    "Write a summary of the conversation so far for someone who will carry on with it. Keep the "
    "goals, the decisions, the facts and names that matter, the results of tools, and what is left "
    "to do. Reply with the summary alone."
)
_INTRODUCTION = "Here is a summary of our conversation so far:\n\n"
_SUMMARY_TOKENS = 1024
_LASTING = ("additional_tools", "configuration_update", FOUND_TOOLS)


async def start_compaction(job: ResponseJob) -> Reply:
    """A conversation that leaves no room for its summary is summed up in pieces, oldest first."""
    request, context = job.request, job.model.executor.capabilities.context_length
    request.chat.tools, request.chat.reasoning_effort = None, "none"
    # The budget is for models whose thinking has no switch.
    request.output = OutputOptions(thinking_budget=0, only_these_tools=True)
    budget = min(_SUMMARY_TOKENS, context // 4, job.body.max_output_tokens or context)
    request.sampling.max_tokens, request.sampling.min_tokens = budget, 1
    messages = request.chat.messages
    while cut := await asyncio.to_thread(_first_piece, job, messages, context - budget):
        piece = await asyncio.to_thread(_asking, request, messages[:cut])
        reply = await job.model.generate([piece])
        try:
            summary = Message(role="user", content=_summary(await _events(reply)))
        finally:
            reply.close()
        messages = [
            *(m for m in messages[:cut] if m.role in INSTRUCTING_ROLES),
            summary,
            *messages[cut:],
        ]
    job.request = await asyncio.to_thread(_asking, request, messages)
    return await job.start()


def _asking(request: InputRequest, messages: list[Message]) -> InputRequest:
    asked = [*messages, Message(role="user", content=_ASK)]
    return deepcopy(replace(request, payload=replace(request.chat, messages=asked)))


def _first_piece(job: ResponseJob, messages: list[Message], room: int) -> int | None:
    """Where it ends. None if all the messages fit, or if no piece of two or more does."""

    def overflows(end: int) -> bool:
        return not fits(_asking(job.request, messages[:end]), room, job.count_tokens)

    if not overflows(len(messages)):
        return None
    spoken = [i for i, message in enumerate(messages) if message.role not in INSTRUCTING_ROLES]
    ends = [i for i in spoken[2:] if messages[i].role != "tool"]
    fitting = bisect_left(ends, True, key=overflows)
    return ends[fitting - 1] if fitting else None


async def _events(reply: Reply) -> list[Event]:
    return [event async for _, events in reply.events() for event in events]


def _summary(events: list[Event]) -> str:
    if refusal := "".join(event.text for event in events if isinstance(event, Refusal)):
        raise RequestError(refusal, param="input", code="content_filter")
    if not (summary := collect(events).text.strip()):
        raise ServerError("The model wrote no summary, so nothing was compacted.")
    return _INTRODUCTION + summary


async def finish_compaction(job: ResponseJob, reply: Reply, sealer: Sealer) -> dict[str, Any]:
    item = _compaction(job, await _events(reply), sealer)
    return {
        "id": f"resp_{secrets.token_hex(20)}",
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [item],
        "usage": usage_object(reply.usage),
    }


class CompactionWriter(ResponseWriter):
    """Answers a `compaction_trigger`. Codex fails unless that gives exactly one compaction."""

    def __init__(self, job: ResponseJob, sealer: Sealer, reasoning_events: ReasoningEvents) -> None:
        super().__init__(job, sealer, reasoning_events)
        self._summary_events: list[Event] = []

    def feed(self, event: Event) -> None:
        self._summary_events.append(event)
        if isinstance(event, Finished):
            item = _compaction(self._job, self._summary_events, self._sealer)
            self._emit("output_item.added", output_index=0, item=item)
            self._add_output(item)
            super().feed(Finished("stop", event.usage))  # A summary that was cut is still one.


def _compaction(job: ResponseJob, events: list[Event], sealer: Sealer) -> Item:
    sealed = sealer.seal("compaction", [*_kept(job), *read_items(_summary(events))])
    return {"id": f"cmp_{secrets.token_hex(20)}", "type": "compaction", "encrypted_content": sealed}


def _kept(job: ResponseJob) -> list[Item]:
    """Instructions, tools and settings, and the latest user messages word for word."""
    characters, kept = job.model.executor.capabilities.context_length // 2, []
    for item in reversed(job.items):
        if item.get("role") == "user" and item["type"] == "message":
            characters -= sum(len(part.get("text", "")) for part in item["content"])
            kept += [item] if characters >= 0 else []
        elif item["type"] in _LASTING or item.get("role") in INSTRUCTING_ROLES:
            kept.append(item)
        elif item["type"] == "tool_search_output":  # Its call is gone, but its tools stay.
            kept.append({"type": FOUND_TOOLS, "tools": item["tools"]})
    return kept[::-1]
