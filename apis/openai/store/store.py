"""Stored responses: saving, finding, leasing, and forgetting."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from sqlalchemy import URL, Connection, delete, func, insert, select, update

from tokenlane.apis.openai.store import chains
from tokenlane.apis.openai.store.batches import Batches
from tokenlane.apis.openai.store.chains import ChainNode, Item
from tokenlane.apis.openai.store.conversations import Addition, Conversations
from tokenlane.apis.openai.store.database import Database
from tokenlane.apis.openai.store.encoding import decode_stored, encode_stored
from tokenlane.apis.openai.store.files import Files
from tokenlane.apis.openai.store.leases import (
    LEASE_SECONDS,
    OUTAGE_SECONDS,
    Leases,
    renewed,
)
from tokenlane.apis.openai.store.leases import UNFINISHED as UNFINISHED
from tokenlane.apis.openai.store.owners import open_to
from tokenlane.apis.openai.store.schema import conversations, events, is_id, items, responses
from tokenlane.pipeline.errors import ServerError
from tokenlane.pipeline.json_object import Json

_SWEEP_SECONDS = 600
_SWEEP_BATCH = 100
_ROW_EVENTS = 256
_PAGE_ROWS, _PAGE_BYTES = 64, 1 << 20  # of events
_ABANDONED = {
    "code": "server_error",
    "message": "The server that was working on it has stopped, or could not write to the store.",
}


@dataclass(frozen=True)
class StoredResponse:
    response: Json
    inputs: list[ChainNode]  # all that the model was given, earlier turns included
    chain: list[ChainNode]  # those, and its output


class Store:
    """Any number of servers may share one. An owner finds only its own, and those with none."""

    def __init__(self, url: URL, *, max_age: float, max_size: int, max_files_size: int) -> None:
        """In seconds and in bytes."""
        self._database = Database(url)
        self.encryption_key = self._database.encryption_key
        self.files = Files(self._database, max_age=max_age, max_size=max_files_size)
        self.leases = Leases(self._database)
        self.batches = Batches(self._database, self.files, max_age=max_age)
        self.conversations = Conversations(self._database, max_age, self._count)
        self._max_age, self._max_size = max_age, max_size
        self._written = 0  # bytes, since the last sweep
        self._sweep_due = asyncio.Event()

    def close(self) -> None:
        self._database.close()

    async def create(
        self,
        response: Json,
        inputs: list[ChainNode],
        owner: str = "",
        addition: Addition | None = None,
    ) -> None:
        """One that is unfinished is leased to this server, which must hold it in `leases`."""

        def work(connection: Connection) -> int:
            values, size = _save(connection, response, inputs, owner)
            connection.execute(
                insert(responses).values(id=response["id"], created_at=time.time(), **values)
            )
            return size + self._add(connection, response, addition, owner)

        self._count(await self._database.write(work))

    async def advance(
        self,
        response: Json,
        inputs: list[ChainNode],
        new_events: Sequence[Json],
        owner: str = "",
        addition: Addition | None = None,
    ) -> bool:
        """Records background work and renews its lease. False: it is no longer ours."""

        def work(connection: Connection) -> int | None:
            ours = (responses.c.id == response["id"]) & responses.c.status.in_(UNFINISHED)
            # A commit may have gone through although its connection was lost.
            last = _last_number(connection, response["id"])
            unsaved = [event for event in new_events if event["sequence_number"] > last]
            rows = _rows_of_events(response["id"], unsaved)
            logged = sum(len(row["body"]) for row in rows)
            status, grown = response["status"], responses.c.size + logged
            if not connection.execute(
                update(responses)
                .where(ours)
                .values(status=status, lease_until=renewed(), size=grown)
            ).rowcount:
                return None
            if rows:
                connection.execute(insert(events), rows)
            if status in UNFINISHED:
                return logged
            values, size = _save(connection, response, inputs, owner)
            del values["size"]
            connection.execute(
                update(responses).where(responses.c.id == response["id"]).values(values)
            )
            return logged + size + self._add(connection, response, addition, owner)

        written = await self._database.write(work)
        self._count(written or 0)
        return written is not None

    async def get(self, response_id: str, owner: str = "") -> StoredResponse | None:
        def work(connection: Connection) -> tuple[StoredResponse | None, bool]:
            if (row := self._row(connection, response_id, owner)) is None:
                return None, False
            chain = chains.load(connection, row.last_output)
            if row.last_output and not chain:  # deleted between the two reads
                return None, False
            count = next((i for i, node in enumerate(chain, 1) if node.key == row.last_input), 0)
            response = decode_stored(row.body) | {"status": row.status}
            response["output"] = [node.item for node in chain[count:]]
            if row.status == "failed" and not response["error"]:
                response["error"] = _ABANDONED
            return StoredResponse(response, chain[:count], chain), self.leases.lapsed(row)

        stored, lapsed = await self._database.read(work)
        if not lapsed:
            return stored
        await self.leases.fail_if_abandoned(response_id)
        return (await self._database.read(work))[0]

    async def events_after(
        self, response_id: str, number: int, owner: str = ""
    ) -> tuple[list[Json], int, bool]:
        """A page of its later events, the number of its last one, and whether more may come."""

        def work(connection: Connection) -> tuple[list[Json], int, bool]:
            row = self._row(connection, response_id, owner)  # first, so no final event is missed
            return (
                _page_of_events(connection, response_id, number),
                _last_number(connection, response_id),
                row is not None and row.status in UNFINISHED and not self.leases.lapsed(row),
            )

        return await self._database.read(work)

    async def find_items(self, ids: Sequence[str], owner: str = "") -> dict[str, Item]:
        def work(connection: Connection) -> dict[str, Item]:
            found = chains.find(connection, ids, owner)
            return found | self.conversations.find(connection, set(ids).difference(found), owner)

        return await self._database.read(work) if ids else {}

    async def cancel(self, response_id: str) -> None:
        ending = update(responses).where(
            responses.c.id == response_id, responses.c.status.in_(UNFINISHED)
        )
        await self._database.write(
            lambda c: c.execute(ending.values(status="cancelled", lease_until=None)).rowcount
        )

    async def delete(self, response_id: str, owner: str = "") -> bool:
        def work(connection: Connection) -> bool:
            return self._row(connection, response_id, owner) is not None and bool(
                _remove(connection, response_id)
            )

        return await self._database.write(work)

    async def keep_bounded(self) -> None:
        """Runs until cancelled."""
        while True:
            self._sweep_due.clear()
            with suppress(ServerError):  # It is logged, and the next sweep tries again.
                await self.sweep()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sweep_due.wait(), _SWEEP_SECONDS)

    async def sweep(self) -> None:
        """Removes what is too old, then the oldest until the rest fits. In short transactions."""

        def total(connection: Connection) -> int:
            tables = (items, responses, conversations)
            return sum(int(connection.scalar(select(func.sum(t.c.size))) or 0) for t in tables)

        def remove_some(connection: Connection, excess: int) -> int:
            now, freed = time.time(), 0
            for since, remove in _oldest(connection, now):
                if freed >= excess and since >= now - self._max_age:
                    break
                freed += remove()
            return freed

        self._written = 0
        excess = await self._database.read(total) - self._max_size
        while freed := await self._database.write(partial(remove_some, excess=excess)):
            excess -= freed

    def _add(
        self, connection: Connection, response: Json, addition: Addition | None, owner: str
    ) -> int:
        """A conversation gets a whole turn or nothing of it. Returns the bytes written."""
        if addition is None or response["status"] not in ("completed", "incomplete"):
            return 0
        turn = [*addition.inputs, *response["output"]]
        return self.conversations.append(connection, addition.conversation, turn, owner)[1]

    def _count(self, written: int) -> None:
        self._written += written
        if self._written > self._max_size / 20:
            self._sweep_due.set()

    def _row(self, connection: Connection, response_id: str, owner: str) -> Any:
        if not is_id(response_id):
            return None
        visible = open_to(responses.c.owner, owner)
        fresh = responses.c.created_at >= time.time() - self._max_age
        return connection.execute(
            select(responses).where((responses.c.id == response_id) & fresh & visible)
        ).first()


def _last_number(connection: Connection, response_id: str) -> int:
    last = func.coalesce(func.max(events.c.last_number), -1)
    return int(connection.scalar(select(last).where(events.c.response_id == response_id)) or 0)


def _rows_of_events(response_id: str, given: Sequence[Json]) -> list[dict[str, Any]]:
    """A row is decoded whole, and an outage may have left a great many events."""
    runs = (given[at : at + _ROW_EVENTS] for at in range(0, len(given), _ROW_EVENTS))
    own = {"response_id": response_id}
    return [own | {"last_number": x[-1]["sequence_number"], "body": encode_stored(x)} for x in runs]


def _page_of_events(connection: Connection, response_id: str, after: int) -> list[Json]:
    later = (events.c.response_id == response_id) & (events.c.last_number > after)
    query = select(events.c.body).where(later).order_by(events.c.last_number).limit(_PAGE_ROWS)
    found, size = list[Json](), 0
    with connection.scalars(query) as bodies:
        for body in bodies:
            found += (event for event in decode_stored(body) if event["sequence_number"] > after)
            if (size := size + len(body)) >= _PAGE_BYTES:
                break
    return found


def _save(
    connection: Connection, response: Json, inputs: list[ChainNode], owner: str
) -> tuple[Json, int]:
    """Saves its items. Returns its row's values, and the bytes written in all."""
    chain = chains.extend(inputs, response["output"], owner, generated=True)
    body = msgspec.json.encode(response | {"output": []})
    values = {
        "status": response["status"],
        "lease_until": time.time() + LEASE_SECONDS if response["status"] in UNFINISHED else None,
        "last_input": inputs[-1].key if inputs else None,
        "last_output": chain[-1].key if chain else None,
        "size": len(body),
        "body": body,
        "owner": owner,
    }
    return values, len(body) + chains.save(connection, chain)


def _oldest(connection: Connection, now: float) -> list[tuple[float, Callable[[], int]]]:
    """Responses and conversations by age, each with the function that removes it."""
    made, changed = responses.c.created_at, conversations.c.updated_at
    unleased = func.coalesce(responses.c.lease_until, 0) < now - OUTAGE_SECONDS
    idle = select(responses.c.id, made).where(unleased)
    found: list[tuple[float, Callable[[], int]]] = [
        (row.created_at, partial(_remove, connection, row.id))
        for row in connection.execute(idle.order_by(made).limit(_SWEEP_BATCH))
    ]
    unused = select(conversations.c.id, changed).order_by(changed)
    found += [
        (row.updated_at, partial(_remove_conversation, connection, row))
        for row in connection.execute(unused.limit(_SWEEP_BATCH))
    ]
    return sorted(found, key=lambda each: each[0])[:_SWEEP_BATCH]


def _remove_conversation(connection: Connection, row: Any) -> int:
    """Unless another server has just added to it."""
    same = (conversations.c.id == row.id) & (conversations.c.updated_at <= row.updated_at)
    return connection.scalar(delete(conversations).where(same).returning(conversations.c.size)) or 0


def _remove(connection: Connection, response_id: str) -> int:
    removing = delete(responses).where(responses.c.id == response_id)
    row = connection.execute(removing.returning(responses.c.last_output, responses.c.size)).first()
    return 0 if row is None else int(row.size) + chains.prune(connection, row.last_output)
