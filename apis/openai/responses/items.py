"""Input items, checked and put in their stored form."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenlane.apis.http.body import convert, invalid
from tokenlane.apis.openai.common.content import read_parts
from tokenlane.apis.openai.common.generation import Effort
from tokenlane.apis.openai.common.thinking import read_answer
from tokenlane.apis.openai.responses.tools import ToolUpdate
from tokenlane.apis.openai.store.chains import Item
from tokenlane.pipeline.attachment import Attachment
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.request import Part, TextPart

TRIGGER = "compaction_trigger"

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
    call_id: str | None = None
    output: str | list[Any]


class _FunctionOutput(_Output, kw_only=True):
    name: str | None = None  # With no `call_id`, this tells which call it answers.
    namespace: str | None = None


class _SearchCall(_Item, kw_only=True):
    arguments: Any
    call_id: str | None = None


class _SearchOutput(_Item, kw_only=True):
    tools: list[dict[str, Any]]
    call_id: str | None = None


class _Effort(Struct):
    effort: Effort | None = None


class _Format(Struct):
    format: dict[str, Any]


class _Update(_Item, kw_only=True):
    reasoning: _Effort | None = None
    text: _Format | None = None
    tools: ToolUpdate | None = None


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
    "function_call_output": _FunctionOutput,
    "custom_tool_call_output": _Output,
    "tool_search_call": _SearchCall,
    "tool_search_output": _SearchOutput,
    "additional_tools": _Tools,
    "configuration_update": _Update,
    "compaction": _Compaction,
    TRIGGER: _Item,
    "item_reference": _Reference,
}
_COMPACTIONS = ("compaction_summary", "context_compaction")  # Codex's other names for one
_WITH_STATUS = (_Message, _Call, _Output, _SearchCall, _SearchOutput)


def is_foreign(item: Item) -> bool:
    """Such an item is stored as it came."""
    return item["type"] not in _TYPES


def read_items(given: str | list[dict[str, Any]], at: str = "input") -> list[Item]:
    listed = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [_read_item(item, f"{at}[{index}]") for index, item in enumerate(listed)]


def _read_item(given: dict[str, Any], at: str) -> Item:
    kind = given.get("type") or ("item_reference" if given.keys() <= {"id", "type"} else "message")
    if not isinstance(kind, str):
        raise invalid(f"{at}.type", "it must be a string")
    if kind in _COMPACTIONS and given.get("encrypted_content"):
        kind = "compaction"
    read = convert(given, _TYPES.get(kind, _Item), at)
    if kind not in _TYPES:
        return _stored_foreign(given)
    item: Item = {"type": kind, **msgspec.to_builtins(read)}
    if kind == "message":
        item |= _message_content(item, given.get("reasoning_content"), f"{at}.content")
    elif kind == "reasoning":
        item["summary"] = [{"type": "summary_text", **part} for part in item.get("summary", ())]
        item["content"] = [{"type": "reasoning_text", **part} for part in item.get("content", ())]
    elif kind == "additional_tools":
        item.setdefault("role", "developer")
    elif isinstance(read, _SearchCall | _SearchOutput):
        item["execution"] = "server" if given.get("execution") == "server" else "client"
    elif isinstance(item.get("output"), list):
        item["output"] = _stored_parts(read_parts(item["output"], f"{at}.output"), False)
    if kind == "custom_tool_call_output":  # The SDK's type for a listed one requires it.
        item.setdefault("call_id", "")
    if isinstance(read, _Tools | _SearchOutput):
        item["tools"] = list(map(_stored_tool, read.tools))
    status = "incomplete" if given.get("status") == "incomplete" else "completed"
    return item | ({"status": status} if isinstance(read, _WITH_STATUS) else {})


def _stored_foreign(item: Item) -> Item:
    """With what is optional in a request, and required of a listed item."""
    if not item["type"].endswith(("_call", "_call_output")):
        return item
    filled = item | {"status": item.get("status") or "completed"}
    if item["type"].endswith("_output") and not item.get("call_id"):
        filled["call_id"] = item.get("id") or ""  # Its `id` is replaced if it is the call's.
    return filled


def _message_content(message: Item, reasoning: Any, at: str) -> Item:
    content = message["content"]
    given = [content] if isinstance(content, str) else content
    if message["role"] != "assistant":
        return {"content": _stored_parts(read_parts(given, at), False)}
    parts, thought = read_answer(given, at, reasoning if isinstance(reasoning, str) else None)
    return {"content": _stored_parts(parts, True)} | (
        {"reasoning_content": thought} if thought else {}
    )


def _stored_tool(tool: Item) -> Item:
    """With what the SDK requires."""
    if tool.get("type") == "namespace":
        return tool | {"description": tool.get("description") or ""}
    return {"type": "function"} | tool


def _stored_parts(parts: Iterable[Part], is_answer: bool) -> list[Item]:
    shape = {"type": "output_text", "annotations": []} if is_answer else {"type": "input_text"}
    return [
        shape | {"text": part.text} if isinstance(part, TextPart) else _stored_media(part)
        for part in parts
    ]


def _stored_media(part: ImagePart | Attachment) -> Item:
    uploaded = {"file_id": part.file_id} if part.file_id else None
    if isinstance(part, ImagePart):
        source = uploaded or {"image_url": part.url}
        return {"type": "input_image", **source, "detail": "low" if part.low_detail else "auto"}
    if part.kind == "audio":
        return {"type": "audio_url", "audio_url": {"url": part.url}}
    source = uploaded or {"file_data" if part.url.startswith("data:") else "file_url": part.url}
    return {"type": "input_file", **source} | ({"filename": part.name} if part.name else {})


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


def resolve_references(
    items: Sequence[Item], found: dict[str, Item], at: str = "input"
) -> list[Item]:
    wanted, resolved = set(ids_to_look_up(items)), []
    for index, item in enumerate(items):
        stored = found.get(item["id"]) if item.get("id") in wanted else None
        if item["type"] == "item_reference" and stored is None:
            raise RequestError(
                f"The item `{item['id']}` was not found. Items are kept only with `store: true`.",
                param=f"{at}[{index}].id",
                code="item_not_found",
                status=404,
            )
        resolved.append(
            stored if stored and item["type"] in ("item_reference", stored["type"]) else item
        )
    return resolved
