"""Input items: checked and put in their stored form, then read as a conversation."""

import logging
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenlane.apis.http.body import convert, invalid, unsupported
from tokenlane.apis.openai.common.content import read_part
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.apis.openai.responses.store.chains import Item
from tokenlane.apis.openai.responses.tools import flat_name
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.prompt import join_texts
from tokenlane.pipeline.request import Message, TextPart, ToolCall

logger = logging.getLogger(__name__)

_Id = Annotated[str, Meta(max_length=256)]


class _Item(Struct, kw_only=True, omit_defaults=True):
    id: _Id | None = None


class _Message(_Item, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]
    phase: Literal["commentary", "final_answer"] | None = None


class _Text(Struct):
    text: str


class _Reasoning(_Item, kw_only=True):
    summary: list[_Text] | None = None
    content: list[_Text] | None = None
    encrypted_content: str | None = None


class _Call(_Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call, kw_only=True):
    arguments: str


class _CustomCall(_Call, kw_only=True):
    input: str


class _Output(_Item, kw_only=True):
    call_id: str
    output: str | list[Any]


class _Tools(_Item, kw_only=True):
    tools: list[dict[str, Any]]
    role: str | None = None


class _Compaction(_Item, kw_only=True):
    encrypted_content: str


class _Reference(Struct):
    id: _Id


_TYPES: dict[str, type[Struct]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "custom_tool_call": _CustomCall,
    "function_call_output": _Output,
    "custom_tool_call_output": _Output,
    "additional_tools": _Tools,
    "compaction": _Compaction,
    "item_reference": _Reference,
}


def read_items(given: str | list[dict[str, Any]]) -> list[Item]:
    listed = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [_read_item(item, f"input[{index}]") for index, item in enumerate(listed)]


def _read_item(given: dict[str, Any], at: str) -> Item:
    kind = given.get("type") or ("item_reference" if given.keys() <= {"id", "type"} else "message")
    if not isinstance(kind, str) or kind not in _TYPES:
        raise unsupported(f"{at}.type", f"this server has no use for `{kind!s:.60}` items")
    item: Item = {"type": kind, **msgspec.to_builtins(convert(given, _TYPES[kind], at))}
    if kind == "message":
        content = item["content"]
        is_answer = item["role"] == "assistant"
        item["content"] = _parts(
            [content] if isinstance(content, str) else content, f"{at}.content", is_answer
        )
    elif kind == "reasoning":
        item["summary"] = [{"type": "summary_text", **part} for part in item.get("summary", ())]
        item["content"] = [{"type": "reasoning_text", **part} for part in item.get("content", ())]
    elif kind == "additional_tools":
        item.setdefault("role", "developer")
    elif isinstance(item.get("output"), list):
        item["output"] = _parts(item["output"], f"{at}.output", False)
    status = "incomplete" if given.get("status") == "incomplete" else "completed"
    return item | ({"status": status} if kind == "message" or "call_id" in item else {})


def _parts(given: list[Any], at: str, is_answer: bool) -> list[Item]:
    shape = {"type": "output_text", "annotations": []} if is_answer else {"type": "input_text"}
    return [
        shape | {"text": part.text}
        if isinstance(part, TextPart)
        else {
            "type": "input_image",
            "image_url": part.url,
            "detail": "low" if part.low_detail else "auto",
        }
        for part in _content(given, at)
    ]


def ids_to_look_up(items: Sequence[Item]) -> list[str]:
    """References, and reasoning that a client sent back without its text."""
    return [
        item["id"]
        for item in items
        if item["type"] == "item_reference"
        or (
            item["type"] == "reasoning"
            and item.get("id")
            and not (item["content"] or item.get("encrypted_content"))
        )
    ]


def resolve_references(items: Sequence[Item], found: dict[str, Item]) -> list[Item]:
    wanted, resolved = set(ids_to_look_up(items)), []
    for index, item in enumerate(items):
        stored = found.get(item["id"]) if item.get("id") in wanted else None
        if item["type"] == "item_reference" and stored is None:
            raise RequestError(
                f"The item `{item['id']}` was not found. Items are kept only with `store: true`.",
                param=f"input[{index}].id",
                code="item_not_found",
                status=404,
            )
        resolved.append(
            stored if stored and item["type"] in ("item_reference", stored["type"]) else item
        )
    return resolved


def unpack(items: Sequence[Item], sealer: Sealer) -> Iterator[Item]:
    """With each compaction replaced by the items that it holds."""
    for item in items:
        if item["type"] != "compaction":
            yield item
        elif (held := sealer.open("compaction", item["encrypted_content"])) is None:
            raise invalid("input", "a compaction item was not made by this server")
        else:
            yield from held


def as_messages(items: Sequence[Item], sealer: Sealer, given: int) -> list[Message]:
    """The reasoning, text and calls of one model turn are separate items, and one message.

    The last `given` items are the request's own `input`.
    """
    messages: list[Message] = []
    reasoning = ""
    for index, item in enumerate(items, given - len(items)):
        at = f"input[{index}]" if index >= 0 else "previous_response_id"
        kind, last = item["type"], messages[-1] if messages else None
        turn = last if last and last.role == "assistant" else None
        if kind == "reasoning":
            reasoning = str(join_texts("\n", reasoning, _reasoning_text(item, sealer)))
            continue
        if kind == "message" and item["role"] == "assistant" and turn and turn.tool_calls:
            turn.content = join_texts(
                "\n",
                turn.text,
                Message(role="assistant", content=_content(item["content"], at)).text,
            )
        elif kind == "message":
            messages.append(
                Message(role=item["role"], content=_content(item["content"], f"{at}.content"))
            )
        elif "output" in item:
            messages.append(
                Message(
                    role="tool",
                    content=_content(item["output"], f"{at}.output"),
                    tool_call_id=item["call_id"],
                )
            )
        elif "call_id" in item:
            if turn is None:
                messages.append(turn := Message(role="assistant"))
            name = flat_name(item["name"], item.get("namespace"))
            turn.tool_calls = [
                *(turn.tool_calls or ()),
                ToolCall(id=item["call_id"], name=name, arguments=_arguments(item)),
            ]
        if reasoning and messages and messages[-1].role == "assistant":
            messages[-1].reasoning = str(join_texts("\n", messages[-1].reasoning, reasoning))
        reasoning = ""
    return messages


def _arguments(call: Item) -> str | dict[str, Any]:
    if call["type"] == "custom_tool_call":
        return {"input": call["input"]}
    arguments: str = call["arguments"]
    # A call that the token limit cut is no JSON, and the client cannot mend stored history.
    return {"incomplete_arguments": arguments} if call["status"] == "incomplete" else arguments


def _content(value: str | list[Item], at: str) -> Any:
    return (
        value
        if isinstance(value, str)
        else [read_part(x, f"{at}[{i}]") for i, x in enumerate(value)]
    )


def _reasoning_text(item: Item, sealer: Sealer) -> str:
    if item.get("content") or not item.get("encrypted_content"):
        return "\n".join(part["text"] for part in item.get("content") or item["summary"])
    text: str | None = sealer.open("reasoning", item["encrypted_content"])
    if text is None:
        logger.warning("Skipped reasoning that was encrypted by another server")
    return text or ""
