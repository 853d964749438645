"""Lets a plugin's output stream be async, and tells its author what it got wrong."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from tokenlane.pipeline.errors import PluginMistake
from tokenlane.pipeline.events import Event, FinishReason, Usage
from tokenlane.pipeline.mistakes import check_event
from tokenlane.pipeline.plugin_loop import wait_for
from tokenlane.pipeline.processor import Ending, OutputStream


def is_async(method: object) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)


class PluginStream:
    """Stands in for it in a chain. If it `waits`, it must not be called on the server's loop."""

    def __init__(self, stream: Any) -> None:
        if not (hasattr(stream, "feed") and hasattr(stream, "flush")) or isinstance(stream, type):
            kind = "class" if isinstance(stream, type) else f"`{type(stream).__name__}`"
            raise PluginMistake(f"`open` returned a {kind}, not an `OutputStream` or None")
        self._stream = stream
        self.listens = getattr(type(stream), "ended", OutputStream.ended) is not OutputStream.ended
        self.waits = any(is_async(getattr(stream, x, None)) for x in ("feed", "flush", "ended"))

    @property
    def unparsed(self) -> int:
        return getattr(self._stream, "unparsed", 0)

    def feed(self, event: Event) -> Iterable[Event]:
        return _events(self._stream.feed, event)

    def flush(self, reason: FinishReason) -> Iterable[Event]:
        return _events(self._stream.flush, reason)

    def ended(self, reason: Ending, usage: Usage) -> None:
        if inspect.isawaitable(pending := _call(self._stream.ended, reason, usage)):
            wait_for(pending)


def _call(method: Callable[..., Any], *arguments: object) -> Any:
    try:
        return method(*arguments)
    except TypeError as error:
        if error.__traceback__ and not error.__traceback__.tb_next:  # It was never entered.
            raise PluginMistake(str(error)) from None
        raise


def _events(method: Callable[[Any], Any], argument: object) -> list[Event]:
    given = _call(method, argument)
    if type(given) not in (list, tuple):
        if inspect.isawaitable(given):
            given = wait_for(given)
        if isinstance(given, AsyncIterable):
            given = wait_for(_gathered(given))
        if (isinstance(given, str) and given) or not isinstance(given, Iterable):
            raise PluginMistake(
                f"`{method.__name__}` returned a `{type(given).__name__}`, not a list of events"
            )
    events = list(given)
    for event in events:
        check_event(event)
    return events


async def _gathered(events: AsyncIterable[Event]) -> list[Event]:
    return [event async for event in events]
