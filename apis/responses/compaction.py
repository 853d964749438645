"""Has the model sum up a conversation, to stand in for it from then on."""

import asyncio
import secrets
import time
from typing import Any

from tokenlane.apis.responses.items import read_items
from tokenlane.apis.responses.sealing import Sealer
from tokenlane.apis.responses.turn import Turn
from tokenlane.apis.responses.writer import usage_object
from tokenlane.apis.store.chains import Item
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import ServerError
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import Message, OutputOptions

_ASK = (
    "Write a summary of the conversation so far for someone who will carry on with it. Keep the "
    "goals, the decisions, the facts and names that matter, the results of tools, and what is left "
    "to do. Reply with the summary alone."
)
_INTRODUCTION = "Here is a summary of our conversation so far:\n\n"
_SUMMARY_TOKENS = 1024


async def start_compaction(turn: Turn) -> Reply:
    request = turn.request
    request.chat.messages.append(Message(role="user", content=_ASK))
    request.chat.tools, request.chat.reasoning_effort = None, "none"
    request.output = OutputOptions(thinking_budget=0)  # for models whose thinking has no switch
    room = turn.model.executor.capabilities.context_length - await asyncio.to_thread(
        turn.count_tokens
    )
    request.sampling.max_tokens, request.sampling.min_tokens = max(min(_SUMMARY_TOKENS, room), 1), 1
    return await turn.start()


async def finish_compaction(turn: Turn, reply: Reply, sealer: Sealer) -> dict[str, Any]:
    summary = collect(
        [event async for _, events in reply.events() for event in events]
    ).text.strip()
    if not summary:
        raise ServerError("The model wrote no summary, so nothing was compacted.")
    held = [*_kept(turn), *read_items(_INTRODUCTION + summary)]
    sealed = sealer.seal("compaction", held)
    return {
        "id": f"resp_{secrets.token_hex(20)}",
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [
            {
                "id": f"cmp_{secrets.token_hex(20)}",
                "type": "compaction",
                "encrypted_content": sealed,
            }
        ],
        "usage": usage_object(reply.usage),
    }


def _kept(turn: Turn) -> list[Item]:
    """Instructions and tools, and the latest user messages word for word."""
    characters, kept = turn.model.executor.capabilities.context_length // 2, []
    for item in reversed(turn.items):
        if item.get("role") == "user" and item["type"] == "message":
            characters -= sum(len(part.get("text", "")) for part in item["content"])
            kept += [item] if characters >= 0 else []
        elif item["type"] == "additional_tools" or item.get("role") in ("system", "developer"):
            kept.append(item)
    return kept[::-1]
