import hashlib
from collections.abc import AsyncIterator

import msgspec
from cachetools import TTLCache

from tokenlane import Annotation, Event, Finished, Generate, InputRequest, Middleware, Options


class ResponseCache(Middleware):
    """Answers a repeated request with no model, if it asks for the likeliest tokens."""

    class Settings(Options, frozen=True):
        replies: int = 1000
        seconds: float = 600

    options_type = Settings

    def start(self) -> None:
        self.kept = TTLCache[bytes, list[Event]](self.options.replies, self.options.seconds)

    async def run(self, request: InputRequest, generate: Generate) -> AsyncIterator[Event]:
        # The salt keeps one key's replies from another.
        asked = (request.cache_salt, request.payload, request.sampling, request.output)
        key = hashlib.sha256(msgspec.json.encode([*asked, request.extra])).digest()
        repeatable = request.sampling.temperature == 0
        if repeatable and (events := self.kept.get(key)):
            for event in (Annotation("cached", True), *events):
                yield event
            return
        events = []
        async for event in generate(request):
            events.append(event)
            if repeatable and isinstance(event, Finished):
                self.kept[key] = events
            yield event
