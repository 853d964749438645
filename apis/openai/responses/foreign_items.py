"""Items that only other servers and their clients make, as the messages and calls in them."""

from typing import Any, NamedTuple

import msgspec

from tokenlane.apis.openai.store.chains import Item


class _Call(NamedTuple):
    """Where the call of a built-in tool has its parts."""

    name: str
    arguments: str | None
    result: str | None = None  # None: it comes in an item of its own


_CALLS = {
    "local_shell_call": _Call("local_shell", "action"),
    "shell_call": _Call("shell", "action"),
    "apply_patch_call": _Call("apply_patch", "operation"),
    "clock_call": _Call("clock", None),
    "program": _Call("program", "code"),
    "web_search_call": _Call("web_search", "action", "results"),
    "file_search_call": _Call("file_search", "queries", "results"),
    "code_interpreter_call": _Call("code_interpreter", "code", "outputs"),
    "mcp_call": _Call("mcp", "arguments", "output"),
}
_OUTPUTS = {"program_output": "result"} | dict.fromkeys(
    (f"{tool}_call_output" for tool in ("local_shell", "shell", "apply_patch", "clock")), "output"
)


def translate(item: Item) -> list[Item]:
    """Empty if it has nothing for the model. Its shape is not checked, so any must do."""
    kind = item["type"]
    if kind in _CALLS:
        items = _call(item, _CALLS[kind])
    elif kind in _OUTPUTS:
        items = [_output(item, item.get(_OUTPUTS[kind]) or item.get("status"))]
    elif kind == "agent_message" and isinstance(parts := item.get("content"), list):
        items = _message("user", [part.get("text") for part in parts if isinstance(part, dict)])
    elif kind == "current_time_reminder" and item.get("current_time"):
        items = _message("developer", [f"The current time is {item['current_time']}."])
    else:
        return []
    return [
        each | {"id": f"{item['id']}_{place}" if place else item["id"], "status": "completed"}
        for place, each in enumerate(items)
    ]


def _call(item: Item, shape: _Call) -> list[Item]:
    arguments = item.get(shape.arguments or "") or {}
    if not isinstance(arguments, dict) and shape.arguments != "arguments":
        arguments = {shape.arguments: arguments}
    call = {
        "type": "function_call",
        "call_id": _call_id(item),
        "name": str(item.get("name") or shape.name),
        "arguments": _as_text(arguments),
    }
    if shape.result is None:
        return [call]
    # With no result, it would only show the model a tool that it does not have.
    result = item.get(shape.result) or item.get("error")
    return [call, _output(item, result)] if result else []


def _output(item: Item, result: Any) -> Item:
    text = _as_text(result or "")
    call_id = "" if item.get("call_id") == "" and item["type"] in _OUTPUTS else _call_id(item)
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def _message(role: str, texts: list[Any]) -> list[Item]:
    content = [{"type": "input_text", "text": text} for text in texts if isinstance(text, str)]
    return [{"type": "message", "role": role, "content": content}] if content else []


def _call_id(item: Item) -> str:
    return str(item.get("call_id") or item["id"])


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
