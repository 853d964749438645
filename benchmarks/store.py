"""The store's time to continue a conversation, with 1,000 and with 100,000 stored responses.

    python benchmarks/store.py [SMALL_URL LARGE_URL]

The URLs name two empty databases. The default is SQLite in a temporary folder.
"""

import asyncio
import secrets
import statistics
import sys
import tempfile
import time
from typing import Any

import msgspec
from sqlalchemy import create_engine, insert

from tokenlane.apis.openai.store import chains, schema
from tokenlane.apis.openai.store.database import resolve_url
from tokenlane.apis.openai.store.store import Store
from tokenlane.deployment import StoreConfig
from tokenlane.wiring import open_store

SIZES = (1_000, 100_000)
TURNS = 10


def message(role: str) -> dict[str, Any]:
    content = [{"type": "input_text", "text": secrets.token_hex(150)}]
    return {
        "id": f"msg_{secrets.token_hex(20)}",
        "type": "message",
        "role": role,
        "content": content,
    }


def response() -> dict[str, Any]:
    return {
        "id": f"resp_{secrets.token_hex(20)}",
        "status": "completed",
        "output": [message("assistant")],
    }


def fill(url: str, count: int) -> list[str]:
    """In bulk: one commit per response would take minutes. Returns each conversation's end."""
    items, responses, ends = [], [], []
    for _ in range(count // TURNS):
        chain: list[chains.ChainNode] = []
        for _ in range(TURNS):
            made = response()
            chain = chains.extend(chain, [message("user"), *made["output"]])
            body = msgspec.json.encode(made)
            nodes = {"last_input": chain[-2].key, "last_output": chain[-1].key}
            responses.append(
                {
                    "id": made["id"],
                    "created_at": time.time(),
                    "status": "completed",
                    "size": len(body),
                    "body": body,
                    **nodes,
                }
            )
        items += map(chains.as_row, chain)
        ends.append(responses[-1]["id"])
    with create_engine(resolve_url(url)).begin() as connection:
        connection.execute(insert(schema.items), items)
        connection.execute(insert(schema.responses), responses)
    return ends


async def continue_conversation(store: Store, previous: str) -> float:
    start = time.perf_counter()
    stored = await store.get(previous)
    assert stored is not None
    await store.create(response(), chains.extend(stored.chain, [message("user")]))
    return time.perf_counter() - start


async def measure(urls: list[str]) -> None:
    stores = [open_store(StoreConfig(url=url, max_size="100GB")) for url in urls]
    ends = [fill(url, size) for url, size in zip(urls, SIZES, strict=True)]
    rounds = [
        [
            await continue_conversation(store, secrets.choice(own))
            for store, own in zip(stores, ends, strict=True)
        ]
        for _ in range(300)
    ]
    small, large = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
    print(f"{SIZES[0]:,}: {small:.2f} ms, {SIZES[1]:,}: {large:.2f} ms, ratio {large / small:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(sys.argv[1:] or [f"sqlite:///{folder}/{size}.db" for size in SIZES]))
