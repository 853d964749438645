"""Fitting a chat to the context."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.request import INSTRUCTING_ROLES, InputRequest

_REPLY_ROOM = 1024  # the most that is left free when the request sets no limit


def fits(request: InputRequest, room: int, count: Callable[[InputRequest], int]) -> bool:
    try:
        return count(request) <= room
    except RequestError as error:
        if error.code in ("too_many_images", "context_length_exceeded"):
            return False
        raise


def prompt_room(request: InputRequest, context: int) -> int:
    """The tokens that a prompt may have and still leave enough for its reply."""
    return context - (request.sampling.max_tokens or min(_REPLY_ROOM, context // 4))


def drop_oldest_turns(
    request: InputRequest, context: int, count: Callable[[InputRequest], int]
) -> None:
    """Instructions, the last user message and whole tool exchanges stay.

    `count` must leave the request that it is given as it is.
    """
    chat, wanted = request.chat, request.sampling.max_tokens
    messages, request = chat.messages, replace(request, token_limit=context)
    if fits(request, context - (wanted or 1), count):
        return
    asked = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    cuts = [i for i, m in enumerate(messages) if m.role == ("user" if i <= asked else "assistant")]

    def from_cut(cut: int) -> InputRequest:
        kept = [
            m
            for i, m in enumerate(messages)
            if i >= cut or i == asked or m.role in INSTRUCTING_ROLES
        ]
        return replace(request, payload=replace(chat, messages=kept))

    room = prompt_room(request, context)
    if cuts:
        fitting = bisect_left(
            cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(from_cut(cut), room, count)
        )
        chat.messages = from_cut(cuts[fitting]).chat.messages
