"""Which call a tool's result answers, where the items leave `call_id` out."""

from collections.abc import Sequence

from tokenlane.apis.openai.store.chains import Item

OUTPUT_TYPES = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "tool_search_call": "tool_search_output",
}


def paired(items: Sequence[Item]) -> list[Item]:
    """Every call gets an id, and so does every result that can be an answer to one."""
    filled: list[Item] = []
    calls: list[Item] = []
    results: list[Item] = []
    count = 0
    for item in items:
        is_call, is_result = item["type"] in OUTPUT_TYPES, item["type"] in OUTPUT_TYPES.values()
        if (results and not is_result) or item.get("role") == "user":
            _pair(calls, results)
            calls, results = [], []
        if is_call:
            calls.append(item := item | {"call_id": item.get("call_id") or f"call{count:05}"})
            count += 1
        elif is_result:
            results.append(item := dict(item))
        filled.append(item)
    _pair(calls, results)
    return filled


def _pair(calls: list[Item], results: list[Item]) -> None:
    """By id, then by the tool's name, then in order. In linear time: there may be thousands."""
    # The result of a local shell has only an `id`, which may be either of its call's.
    ids = {call.get("id"): call["call_id"] for call in calls} | {
        call["call_id"]: call["call_id"] for call in calls
    }
    for result in results:
        if given := result.get("call_id"):
            result["call_id"] = ids.get(given, given)
    for fields in (("name", "namespace"), ("name",), ()):
        answered = {result.get("call_id") for result in results}
        waiting: dict[tuple[str | None, ...], list[str]] = {}
        for call in reversed(calls):
            if call["call_id"] not in answered:
                key = (OUTPUT_TYPES[call["type"]], *map(call.get, fields))
                waiting.setdefault(key, []).append(call["call_id"])
        for result in results:
            fitting = waiting.get((result["type"], *map(result.get, fields)))
            if fitting and not result.get("call_id"):
                result["call_id"] = fitting.pop()
