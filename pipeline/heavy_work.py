"""Few threads may do long work in Python at once.

The event loop needs the GIL for each thing that it does, and waits for every busy thread in turn.
Small requests pass by, so they never wait for large ones.
"""

import asyncio
from contextlib import AbstractContextManager, nullcontext
from threading import BoundedSemaphore

from tokenlane.pipeline.request import Chat, InputRequest

_THREADS = BoundedSemaphore(3)
_LIGHT_CHARACTERS = 256 << 10
_AS_CHARACTERS = 512  # the work on a message, a part or a tool


def heavy_work() -> AbstractContextManager[object]:
    """Waits for a turn, unless on an event loop. It must not be nested, or hold a plugin's call."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _THREADS
    return nullcontext()


def work_on(request: InputRequest) -> AbstractContextManager[object]:
    """The same, if it is a large chat."""
    if not isinstance(chat := request.payload, Chat):
        return nullcontext()
    size = _AS_CHARACTERS * (len(chat.messages) + len(chat.tools or ()))
    for message in chat.messages:
        if isinstance(content := message.content, str | list):
            size += len(content) * (1 if isinstance(content, str) else _AS_CHARACTERS)
    return heavy_work() if size > _LIGHT_CHARACTERS else nullcontext()
