"""Stored items, read as what the model is given: its messages, its tools and its settings."""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenlane.apis.http.long_json import json_pieces
from tokenlane.apis.http.surrogates import replace_lone_surrogates
from tokenlane.apis.openai.common.content import read_parts
from tokenlane.apis.openai.responses.foreign_items import translate
from tokenlane.apis.openai.responses.items import TRIGGER, is_foreign
from tokenlane.apis.openai.responses.pairing import OUTPUT_TYPES, paired
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.apis.openai.responses.tools import SEARCH, flat_name, tool_names
from tokenlane.apis.openai.store.chains import Item
from tokenlane.pipeline.prompt import join_texts
from tokenlane.pipeline.request import Message, ToolCall

logger = logging.getLogger(__name__)

Placed = tuple[str, Item]  # with the field of the request that it came through


def listed(items: Sequence[Item]) -> list[Item]:
    """In the types that clients can read."""
    shown = (translate(item) if is_foreign(item) else [item] for item in items)
    return [item for each in shown for item in each if item["type"] != TRIGGER]


def unpack(items: Sequence[Item], sealer: Sealer, given: int, history: str) -> list[Placed]:
    """With compactions opened and foreign items translated.

    The last `given` items are the request's own `input`. The rest came through the field `history`.
    """
    placed: list[Placed] = []
    skipped, last = set(), ""
    for index, item in enumerate(items, given - len(items)):
        kind = item["type"]
        if kind != "compaction":
            held = translate(item) if is_foreign(item) else [item]
        elif held := sealer.open("compaction", item["encrypted_content"]):
            placed = [] if last == TRIGGER else placed  # It sums up all that came before.
            # Codex keeps the user's messages beside it.
            said = {_words(each) for _, each in placed if each["type"] == "message"}
            held = [x for x in held if x["type"] != "message" or _words(x) not in said]
        if not held and index >= 0:
            skipped.add(kind)
        at = f"input[{index}]" if index >= 0 else history
        placed += [(at, each) for each in held or () if kind != TRIGGER]
        last = kind
    if skipped:
        logger.warning("Skipped items that this server cannot use: %.200r", sorted(skipped))
    return placed


def _words(message: Item) -> bytes:
    return b"".join(json_pieces((message["role"], message["content"]), "sorted"))


def updated(items: Sequence[Item], group: str, name: str) -> Any:
    """A setting's value in the last `configuration_update` that has it."""
    updates = (x for x in reversed(items) if x["type"] == "configuration_update")
    return next(filter(None, (update.get(group, {}).get(name) for update in updates)), None)


def as_messages(placed: Sequence[Placed], sealer: Sealer) -> list[Message]:
    """The reasoning, text and calls of one model turn are separate items, and one message."""
    messages: list[Message] = []
    reasoning = ""
    for (at, _), item in zip(placed, paired([item for _, item in placed]), strict=True):
        kind, last = item["type"], messages[-1] if messages else None
        turn = last if last and last.role == "assistant" else None
        if kind == "reasoning":
            reasoning = str(join_texts("\n", reasoning, _reasoning_text(item, sealer)))
            continue
        if kind == "message":
            message = Message(role=item["role"], content=_content(item["content"], f"{at}.content"))
            if (own := item.get("reasoning_content")) and own != reasoning:
                reasoning = str(join_texts("\n", reasoning, own))
            if message.role == "assistant" and turn and turn.tool_calls:
                turn.content = join_texts("\n", turn.text, message.text)
            else:
                messages.append(message)
        elif kind in OUTPUT_TYPES.values():
            output = _found(item) if "tools" in item else _content(item["output"], f"{at}.output")
            answered = item.get("call_id") or None
            messages.append(Message(role="tool", content=output, tool_call_id=answered))
        elif kind in OUTPUT_TYPES:
            if turn is None:
                messages.append(turn := Message(role="assistant"))
            name = flat_name(item.get("name", SEARCH), item.get("namespace"))
            call = ToolCall(id=item["call_id"], name=name, arguments=_arguments(item))
            turn.tool_calls = [*(turn.tool_calls or ()), call]
        if reasoning and messages and messages[-1].role == "assistant":
            messages[-1].reasoning = str(join_texts("\n", messages[-1].reasoning, reasoning))
        reasoning = ""
    return messages


def _found(search_output: Item) -> str:
    """Their descriptions join those of the other tools."""
    names = ", ".join(tool_names(search_output["tools"]))
    return f"These tools can now be called: {names}" if names else "No tools were found."


def _arguments(call: Item) -> str | dict[str, Any]:
    if call["type"] == "custom_tool_call":
        return {"input": call["input"]}
    arguments = call["arguments"]
    if not isinstance(arguments, str):
        return msgspec.json.encode(arguments).decode()
    arguments = replace_lone_surrogates(arguments)
    # A call that the token limit cut is no JSON, and the client cannot mend stored history.
    return {"incomplete_arguments": arguments} if call["status"] == "incomplete" else arguments


def _content(value: str | list[Item], at: str) -> Any:
    return value if isinstance(value, str) else read_parts(value, at)


def _reasoning_text(item: Item, sealer: Sealer) -> str:
    if item.get("content") or not item.get("encrypted_content"):
        return "\n".join(part["text"] for part in item.get("content") or item["summary"])
    text: str | None = sealer.open("reasoning", item["encrypted_content"])
    if text is None:
        logger.warning("Skipped reasoning that was encrypted by another server")
    return text or ""
