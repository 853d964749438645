"""The leases of background responses, by which one whose server has gone comes to an end."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, case, select, update

from tokenlane.apis.openai.store.database import Database
from tokenlane.apis.openai.store.schema import responses
from tokenlane.pipeline.errors import ServerError

UNFINISHED = ("queued", "in_progress")
LEASE_SECONDS = 10.0
OUTAGE_SECONDS = 900.0  # how long a server keeps a response that it cannot save
_RENEW_SECONDS = 3.0
_WATCH_SECONDS = 0.25
_GRACE_SECONDS = 2.0
_BATCH = 500


class Leases:
    """One write renews all that this server holds, and one read finds those that were ended."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: dict[str, Callable[[], object]] = {}
        self._keeping: asyncio.Task[None] | None = None

    @contextmanager
    def holding(self, response_id: str, on_ended: Callable[[], object]) -> Iterator[None]:
        """`on_ended` is called if it is cancelled or deleted, by any server."""
        self._held[response_id] = on_ended
        self._keeping = self._keeping or asyncio.create_task(self._keep())
        try:
            yield
        finally:
            del self._held[response_id]
            if not self._held and self._keeping:
                self._keeping.cancel()
                self._keeping = None

    def lapsed(self, row: Any) -> bool:
        return (
            row.status in UNFINISHED and row.lease_until < time.time() and row.id not in self._held
        )

    async def fail_if_abandoned(self, response_id: str) -> None:
        """A lease also runs out while nobody can write, so its holder first gets a chance."""
        lapsed = update(responses).where(
            responses.c.id == response_id,
            responses.c.status.in_(UNFINISHED),
            responses.c.lease_until < time.time(),
        )

        def change(connection: Connection, **values: Any) -> int:
            return connection.execute(lapsed.values(values)).rowcount

        with suppress(ServerError, TimeoutError):
            trial = self._database.write(partial(change, status=responses.c.status))
            if await asyncio.wait_for(trial, _GRACE_SECONDS):
                await asyncio.sleep(_GRACE_SECONDS)
                await self._database.write(partial(change, status="failed", lease_until=None))

    async def _keep(self) -> None:
        renewed_at = time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            ids, now = list(self._held), time.monotonic()
            with suppress(ServerError):  # It is logged, and the next round tries again.
                if now - renewed_at >= _RENEW_SECONDS:
                    await self._database.write(partial(_renew, ids), urgent=True)
                    renewed_at = now
                for response_id in await self._database.read(partial(_ended, ids)):
                    if on_ended := self._held.get(response_id):
                        on_ended()


def renewed() -> Any:
    """A new `lease_until`. A write that has waited for a lock must not set it back."""
    until, present = time.time() + LEASE_SECONDS, responses.c.lease_until
    return case((present > until, present), else_=until)


def _unfinished(ids: list[str]) -> Iterator[Any]:
    for start in range(0, len(ids), _BATCH):
        yield responses.c.id.in_(ids[start : start + _BATCH]) & responses.c.status.in_(UNFINISHED)


def _renew(ids: list[str], connection: Connection) -> None:
    for some in _unfinished(ids):
        connection.execute(update(responses).where(some).values(lease_until=renewed()))


def _ended(ids: list[str], connection: Connection) -> set[str]:
    queries = (select(responses.c.id).where(some) for some in _unfinished(ids))
    return set(ids).difference(*map(connection.scalars, queries))
