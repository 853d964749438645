import re
from collections.abc import AsyncIterator

import numpy as np

from tokenlane import Citation, Event, Generate, InputRequest, Message, Middleware, Options, Text


class Retrieval(Middleware):
    """Shows the model the passages nearest to the question, and cites those that it names."""

    class Settings(Options, frozen=True):
        model: str  # a served model that embeds
        passages: dict[str, str]  # by URL
        count: int = 2

    options_type, chains = Settings, ("chat",)
    vectors: list[list[float]] | None = None

    async def run(self, request: InputRequest, generate: Generate) -> AsyncIterator[Event]:
        passages, model = self.options.passages, self.options.model
        self.vectors = self.vectors or await generate.encode([*passages.values()], model=model)
        question = next((str(x.text) for x in request.chat.messages[::-1] if x.role == "user"), "")
        (asked,) = await generate.encode([question[-200:] or "?"], model=model)
        nearest = np.argsort(-np.dot(self.vectors, asked))[: self.options.count]
        urls = {f"[{n}]": [*passages][place] for n, place in enumerate(nearest, 1)}
        sources = "\n".join(f"{mark} {passages[url]}" for mark, url in urls.items())
        rule = f"Answer from these sources, and cite them like [1].\n{sources}"
        request.chat.messages.insert(0, Message(role="system", content=rule))
        answer = ""
        async for event in generate(request):
            answer += event.text if isinstance(event, Text) else ""
            yield event
        for found in re.finditer("|".join(map(re.escape, urls)), answer):
            yield Citation(urls[found[0]], start=found.start(), end=found.end())
