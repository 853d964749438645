"""Stored batches: making, finding and cancelling them, and leasing each to one server."""

import secrets
import time
from collections.abc import Collection
from functools import partial

import msgspec
from sqlalchemy import Connection, delete, func, insert, select, true

from tokenlane.apis.openai.store.batch_lease import (
    RESERVED_LINE_BYTES,
    BatchLease,
    change_batch,
    with_status,
)
from tokenlane.apis.openai.store.batch_schema import UNFINISHED, batches, page_of
from tokenlane.apis.openai.store.database import Database
from tokenlane.apis.openai.store.files import Files, find_file
from tokenlane.apis.openai.store.owners import open_to, present_owner
from tokenlane.apis.openai.store.schema import is_id
from tokenlane.pipeline.attachment import file_not_found
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

_MOST_UNFINISHED = 1000  # for each owner


class Batches:
    """Any number of servers may share them. An owner finds its own, and those with none."""

    def __init__(self, database: Database, files: Files, *, max_age: float) -> None:
        self._database, self._files, self._max_age = database, files, max_age

    async def create(self, batch: Json, owner: str) -> None:
        def work(connection: Connection) -> None:
            size = batch["request_counts"]["total"] * RESERVED_LINE_BYTES
            self._files.check_room(connection, owner, size)
            if not find_file(connection, batch["input_file_id"], owner, lock=True):
                raise file_not_found(batch["input_file_id"], "input_file_id")
            unfinished = (batches.c.owner == owner, batches.c.status.in_(UNFINISHED))
            if (
                connection.scalar(select(func.count()).where(*unfinished)) or 0
            ) >= _MOST_UNFINISHED:
                message = f"This API key is at its limit of {_MOST_UNFINISHED} unfinished batches."
                raise RequestError(message, code="limit_exceeded", status=429)
            copied = {key: batch[key] for key in ("id", "status", "input_file_id", "expires_at")}
            own = {
                "owner": owner,
                "model": batch["model"] or "",
                "body": msgspec.json.encode(batch),
            }
            connection.execute(
                insert(batches).values(**copied, **own, lease="", lease_until=0, size=size)
            )

        await self._database.write(work)

    async def get(self, batch_id: str, owner: str) -> Json | None:
        query = select(batches.c.body).where(
            batches.c.id == batch_id, open_to(batches.c.owner, owner)
        )
        body = await self._database.read(lambda c: c.scalar(query)) if is_id(batch_id) else None
        return msgspec.json.decode(body) if body else None

    async def page(self, owner: str, after: str | None, limit: int) -> list[Json]:
        query = select(batches.c.body).where(open_to(batches.c.owner, owner))
        query = page_of(query, batches, after, limit, newest_first=True)
        return await self._database.read(lambda c: list(map(msgspec.json.decode, c.scalars(query))))

    async def cancel(self, batch_id: str) -> None:
        """Its server learns of it with its next write. One that is being finalized is left."""
        running = (batches.c.id == batch_id) & batches.c.status.in_(("validating", "in_progress"))
        await self._database.write(
            lambda c: change_batch(c, running, lambda batch: with_status(batch, "cancelling"))
        )

    async def claim(
        self,
        models: Collection[str],
        owners: Collection[str],
        busy: Collection[str],
        *,
        closing: bool = True,
    ) -> BatchLease | None:
        """The oldest that nobody runs, of these models and owners (none: any owner).

        None of a `busy` owner. With `closing`, also any that is cancelled or expired.
        """
        now = time.time()
        free = batches.c.status.in_(UNFINISHED) & (batches.c.lease_until < now)
        owner = present_owner(batches.c.owner).label("owner")
        known = owner.in_([*owners, ""]) if owners else true()
        over = batches.c.status.in_(("cancelling", "finalizing")) | (batches.c.expires_at < now)
        query = select(batches.c.id, owner).where(
            free, (over & closing) | (known & owner.not_in(busy) & batches.c.model.in_(models))
        )
        query = query.order_by(batches.c.id).limit(1)

        def take(connection: Connection, batch_id: str, token: str) -> Json | None:
            return change_batch(connection, free & (batches.c.id == batch_id), _begun, lease=token)

        while row := await self._database.read(lambda c: c.execute(query).first()):
            token = secrets.token_hex(16)
            if batch := await self._database.write(partial(take, batch_id=row.id, token=token)):
                return BatchLease(self._database, self._files, batch, row.owner, token)
        return None

    async def sweep(self) -> None:
        old = (
            batches.c.status.not_in(UNFINISHED),
            batches.c.expires_at < time.time() - self._max_age,
        )
        if await self._database.read(lambda c: c.scalar(select(batches.c.id).where(*old).limit(1))):
            await self._database.write(lambda c: c.execute(delete(batches).where(*old)).rowcount)


def _begun(batch: Json) -> Json:
    return with_status(batch, "in_progress") if batch["status"] == "validating" else batch
