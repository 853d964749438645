"""One visit to the server: a key, a needle, and the requests that are made with them."""

import json
import random
from collections import Counter

import aiohttp
from soak_checker import Failed, Wrong, error_in, events_in, same
from soak_models import FILLERS, KEYS, NEEDLES

_SHARED_START = FILLERS[:32]  # two blocks, for the prefix cache


class Visit:
    """All that it sends follows from its seed and its number."""

    def __init__(self, session: aiohttp.ClientSession, seed: int, number: int, sent: Counter):
        self.session, self.number, self.sent = session, number, sent
        self.rng = rng = random.Random(f"{seed} {number}")
        self.key, self.other_key = rng.sample(list(KEYS.values()), 2)
        self.model = rng.choices(["plain", "wrapped"], [5, 1])[0]
        self.needle = NEEDLES[number % len(NEEDLES)]  # So neighbours never share one.
        self.engine: str | None = "llama"  # whose death may fail it
        self.stream = rng.random() < 0.5

    def words(self, needle: str | None = None) -> list[str]:
        rng = self.rng
        own = rng.choices(FILLERS, k=rng.randint(1, 60))
        own.insert(rng.randint(0, len(own)), needle or self.needle)
        return _SHARED_START * rng.randint(0, 2) + own

    def sampling(self) -> tuple[dict, int]:
        """A body's start, and how many tokens to ask for."""
        temperature = self.rng.choice([0, 0.5])
        return {"model": self.model, "temperature": temperature}, self.rng.randint(1, 12)

    def headers(self, key: str | None = None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key or self.key}", "x-request-id": f"v{self.number}"}

    async def send(self, route: str, body: object = None, *, key: str = "", **options) -> str:
        """`route` is a path to POST to, or a method and a path. Raises `Failed` for an error."""
        method, _, path = route.rpartition(" ")
        self.sent["polls" if options.pop("poll", False) else "requests"] += 1
        async with self.session.request(
            method or "POST", path, json=body, headers=self.headers(key), **options
        ) as response:
            text = await response.text()
        same(response.headers["x-request-id"], f"v{self.number}", "the request's id")
        if response.status != 200:
            same(response.content_type, "application/json", f"the type of {text}")
            raise error_in(json.loads(text), response.status, anthropic="/messages" in path)
        return text

    async def json(self, route: str, body: object = None, **options) -> dict:
        return json.loads(await self.send(route, body, **options))

    async def events(self, route: str, body: dict | None = None) -> list:
        return events_in(await self.send(route, body and body | {"stream": True}))

    async def refused(self, status: int, route: str, body: object = None, **options) -> None:
        try:
            text = await self.send(route, body, **options)
        except Failed as failure:
            if failure.status != status:
                raise
        else:
            raise Wrong(f"{route} should give {status}, and gave {text[:300]}")
