"""All the items that a response is given: its history, wherever that is kept, and its input."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from tokenlane.apis.http.body import invalid
from tokenlane.apis.http.context import RequestContext
from tokenlane.apis.http.limits import Limits, too_large
from tokenlane.apis.openai.responses import items
from tokenlane.apis.openai.responses.pairing import OUTPUT_TYPES
from tokenlane.apis.openai.responses.request import ResponseBody
from tokenlane.apis.openai.store import chains
from tokenlane.apis.openai.store.chains import ChainNode, Item
from tokenlane.apis.openai.store.conversations import with_ids
from tokenlane.apis.openai.store.encoding import encode_stored
from tokenlane.apis.openai.store.store import UNFINISHED, Store
from tokenlane.pipeline.errors import RequestError

# Finds the items of a response that a socket remembers.
Recall = Callable[[str], Awaitable[list[ChainNode] | None]]


async def load_inputs(
    body: ResponseBody, store: Store, context: RequestContext, recall: Recall | None = None
) -> list[ChainNode]:
    owner, previous = context.owner, body.previous_response_id
    earlier = await _previous(previous, store, owner, recall) if previous else []
    given = await asyncio.to_thread(items.read_items, body.input)
    wanted = items.ids_to_look_up(given)
    # What a socket remembers is not in the store.
    found = {node.item["id"]: node.item for node in earlier} if wanted and recall else {}
    given = items.resolve_references(given, found | await store.find_items(wanted, owner))
    if previous and recall:
        _check_results(given, earlier)
    if conversation := body.conversation_id:
        if (kept := await store.conversations.history(conversation, owner)) is None:
            raise missing_conversation(conversation, "conversation")
        given = await asyncio.to_thread(_continued, *kept, given, context.limits)
    return await asyncio.to_thread(chains.extend, earlier, given, owner)


def missing_conversation(conversation_id: str, param: str = "conversation_id") -> RequestError:
    message = f"The conversation `{conversation_id:.80}` was not found."
    return RequestError(message, param=param, code="conversation_not_found", status=404)


def check_conversation(limits: Limits, length: int, size: int) -> None:
    """Every response reads all of it."""
    limits.check("messages", length, "conversation")
    if size > (most := limits.conversation_bytes()):
        raise too_large("The conversation", most, "conversation_size")


async def _previous(
    previous: str, store: Store, owner: str, recall: Recall | None
) -> list[ChainNode]:
    if recall and (remembered := await recall(previous)) is not None:
        return remembered
    if (stored := await store.get(previous, owner)) is None:
        raise RequestError(
            f"The previous response `{previous:.80}` was not found.",
            param="previous_response_id",
            code="previous_response_not_found",
        )
    if stored.response["status"] in UNFINISHED:
        raise invalid("previous_response_id", "that response has not finished yet")
    return stored.chain


def _continued(history: list[Item], size: int, given: list[Item], limits: Limits) -> list[Item]:
    check_conversation(limits, len(history) + len(given), size + len(encode_stored(given)))
    return [*history, *with_ids(given, {item["id"] for item in history})]


def _check_results(given: Sequence[Item], earlier: Sequence[ChainNode]) -> None:
    """On a socket, a result of no call means that the client has lost track of the chain."""
    everything = (*(node.item for node in earlier), *given)
    calls = {item.get("call_id") for item in everything if item["type"] in OUTPUT_TYPES}
    for index, item in enumerate(given):
        answers = item["type"] in OUTPUT_TYPES.values() and item.get("call_id")
        if answers and answers not in calls:
            raise invalid(f"input[{index}].call_id", "no earlier call has that id")
