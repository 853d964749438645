"""Middleware for the soak. Neither is `inline`, so their events cross between two loops."""

import os
import threading
from contextlib import aclosing
from itertools import count

from tokenlane import Middleware, Text


class SecondThought(Middleware):
    """Abandons a first generation after one event, and passes a second on."""

    async def run(self, request, generate):
        async with aclosing(generate(request.copy())) as first:
            await anext(first)
        async for event in generate(request):
            yield event


class Sabotage(Middleware):
    """Now and then it swaps, fails or leaks, to show that the soak notices each."""

    numbers, leaked, last = count(), [], ""

    async def run(self, request, generate):
        kind = {0: "swap", 1: "fail", 2: "leak", 3: "leak", 4: "leak"}.get(next(self.numbers) % 10)
        if kind == "fail":
            raise RuntimeError("sabotage")
        if kind == "leak":
            self.leaked += [os.open(os.devnull, os.O_RDONLY), os.urandom(1 << 20)]
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        async for event in generate(request):
            if isinstance(event, Text) and event.text:
                own = event.text
                if kind == "swap":  # One piece of another request's reply.
                    event, kind = Text(Sabotage.last, event.tokens), None
                Sabotage.last = own
            yield event
