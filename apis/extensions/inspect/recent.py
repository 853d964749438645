"""The latest requests, for the inspector."""

import asyncio
import logging
import os
import secrets
import sqlite3
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from threading import BoundedSemaphore
from typing import Any

import msgspec

from tokenlane.apis.extensions.inspect.views import history
from tokenlane.apis.http.context import RequestContext
from tokenlane.apis.http.long_json import json_pieces
from tokenlane.apis.observability.metrics import SHARED_FOLDER_VARIABLE
from tokenlane.pipeline.json_object import Json

logger = logging.getLogger(__name__)

_MOST_BYTES = 64 << 20  # of all, compressed
_MOST_INDENTED_BYTES = 256 << 10  # Deep nesting makes it hundreds of times as long.
_MOST_PENDING = 64
_OWN_ROUTES = ("/explain", "/inspect/generate")
_TABLE = """
CREATE TABLE IF NOT EXISTS requests (key PRIMARY KEY, owner, started, summary, size, details)"""
_TRIM = """
DELETE FROM requests WHERE key IN (
    SELECT key FROM (
        SELECT key, count(*) OVER newer AS place, sum(size) OVER newer AS total FROM requests
        WINDOW newer AS (ORDER BY started DESC ROWS UNBOUNDED PRECEDING))
    WHERE place > ? OR total > ?)"""


class RecentRequests:
    """In memory, or with several workers, in their temporary folder. One thread does the work."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "inspector")
        self._room = BoundedSemaphore(_MOST_PENDING)

    def keep(self, context: RequestContext, route: str) -> None:
        """For a request that has had its reply. A background response is saved again later."""
        if context.body and route not in _OWN_ROUTES:
            context.on_progress = partial(self._save_soon, secrets.token_hex(12), route)
            context.on_progress(context)

    def trim(self, count: int) -> None:
        self._thread.submit(self._query, _TRIM, count, _MOST_BYTES)

    async def of(self, owner: str) -> list[msgspec.Raw]:
        query = "SELECT summary FROM requests WHERE owner = ? ORDER BY started DESC"
        rows = await asyncio.wrap_future(self._thread.submit(self._query, query, owner))
        return [msgspec.Raw(summary) for (summary,) in rows]

    async def find(self, key: str, owner: str) -> bytes | None:
        query = "SELECT details FROM requests WHERE key = ? AND owner = ?"
        rows = await asyncio.wrap_future(self._thread.submit(self._query, query, key, owner))
        return await asyncio.to_thread(zlib.decompress, rows[0][0]) if rows else None

    async def close(self) -> None:
        if "_database" in vars(self):
            await asyncio.wrap_future(self._thread.submit(self._database.close))
        self._thread.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _database(self) -> sqlite3.Connection:
        folder = os.environ.get(SHARED_FOLDER_VARIABLE)
        place = Path(folder, "requests.sqlite") if folder else ":memory:"
        database = sqlite3.connect(place, isolation_level=None)
        database.execute("PRAGMA synchronous = OFF")
        database.execute(_TABLE)
        return database

    def _query(self, query: str, *values: object) -> list[Any]:
        return self._database.execute(query, values).fetchall()

    def _save_soon(self, key: str, route: str, context: RequestContext) -> None:
        if not self._room.acquire(blocking=False):
            logger.warning("The inspector is behind, and leaves out a request")
            return
        with suppress(RuntimeError):  # The server is stopping.
            self._thread.submit(self._save, _summary(key, context, route), context)

    def _save(self, summary: Json, context: RequestContext) -> None:
        try:
            details = summary | history(context) | {"body": _indented(context.body)}
            packer = zlib.compressobj(1)
            packed = b"".join([*map(packer.compress, json_pieces(details)), packer.flush()])
            if len(packed) > _MOST_BYTES // 2:
                logger.warning("The inspector leaves out a request that is too large")
                return
            row = (summary["key"], context.owner, context.started, msgspec.json.encode(summary))
            self._query(
                "REPLACE INTO requests VALUES (?, ?, ?, ?, ?, ?)", *row, len(packed), packed
            )
            self._query(_TRIM, context.settings.inspect_requests, _MOST_BYTES)
        except Exception:
            logger.exception("The inspector cannot keep a request")
        finally:
            self._room.release()


def _summary(key: str, context: RequestContext, route: str) -> Json:
    return {
        "key": key,
        "request_id": context.id,
        "started": context.started,
        "seconds": round(time.time() - context.started, 3),
        "route": route,
        "model": context.model_name,
        "status": context.status,
        "outcome": context.outcome,
        "error": context.failure and str(context.failure),
        "prompt_tokens": context.prompt_tokens,
        "completion_tokens": context.completion_tokens,
    }


def _indented(body: bytes) -> str:
    """As text, since a browser would round a long seed."""
    with suppress(msgspec.DecodeError, RecursionError):
        body = msgspec.json.format(body) if len(body) <= _MOST_INDENTED_BYTES else body
    return body.decode("utf-8-sig", errors="replace")
