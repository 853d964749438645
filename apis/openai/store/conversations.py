"""Conversations: lists of items that clients and responses add to."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, delete, func, insert, select, update

from tokenlane.apis.openai.store.chains import Item, id_prefix
from tokenlane.apis.openai.store.database import Database
from tokenlane.apis.openai.store.encoding import decode_stored, encode_stored
from tokenlane.apis.openai.store.owners import open_to
from tokenlane.apis.openai.store.schema import conversation_items as items
from tokenlane.apis.openai.store.schema import conversations
from tokenlane.pipeline.json_object import Json

# Takes a conversation's number of items and its bytes, and raises if they are too many.
CheckSize = Callable[[int, int], None]

_ID = re.compile(r"[\w-]{1,256}", re.ASCII)  # It has to fit in a path.
_OUR_ID = re.compile(r"[a-z]+_[0-9a-f]{40}")
_BATCH = 500
_UNLISTED = ("compaction_trigger",)  # Clients have no type for it, but history needs it.


class Addition(NamedTuple):
    """What a response brings to its conversation, besides its output."""

    conversation: str
    inputs: list[Item]


class Conversations:
    """None or False stands for one that is missing, expired or another owner's."""

    def __init__(self, database: Database, max_age: float, count: Callable[[int], None]) -> None:
        """`count` is told of the bytes written."""
        self._database, self._max_age, self._count = database, max_age, count

    async def create(
        self, metadata: Json, added: Sequence[Item], owner: str, check: CheckSize
    ) -> Json:
        made, now = f"conv_{secrets.token_hex(20)}", time.time()
        body = msgspec.json.encode(metadata)
        row = {"id": made, "owner": owner, "created_at": now, "updated_at": now, "body": body}

        def work(connection: Connection) -> tuple[Json, int]:
            own = len(made) + len(body)
            creating = insert(conversations).values(size=own, **row).returning(conversations)
            created = _as_object(connection.execute(creating).one())
            return created, own + self.append(connection, made, added, owner, check)[1]

        created, size = await self._database.write(work)
        self._count(size)
        return created

    async def get(self, conversation: str, owner: str) -> Json | None:
        row = await self._database.read(lambda c: self._row(c, conversation, owner))
        return row and _as_object(row)

    async def set_metadata(self, conversation: str, metadata: Json, owner: str) -> Json | None:
        def work(connection: Connection) -> Json | None:
            if (row := self._lock(connection, conversation, owner)) is None:
                return None
            body = msgspec.json.encode(metadata)
            _change(connection, row, body=body, size=row.size + len(body) - len(row.body))
            return _as_object(row) | {"metadata": metadata}

        return await self._database.write(work)

    async def delete(self, conversation: str, owner: str) -> bool:
        removing = delete(conversations).where(self._visible(conversation, owner))
        return await self._database.write(lambda c: bool(c.execute(removing).rowcount))

    async def add(
        self, conversation: str, added: Sequence[Item], owner: str, check: CheckSize | None = None
    ) -> list[Item] | None:
        """Returns the items as they are listed."""
        kept, size = await self._database.write(
            lambda connection: self.append(connection, conversation, added, owner, check)
        )
        self._count(size)
        return kept and [item for item in kept if item["type"] not in _UNLISTED]

    def append(
        self,
        connection: Connection,
        conversation: str,
        added: Sequence[Item],
        owner: str,
        check: CheckSize | None = None,
    ) -> tuple[list[Item] | None, int]:
        """Within the caller's transaction. Returns the items with their ids, and their bytes."""
        if (row := self._lock(connection, conversation, owner)) is None:
            return None, 0
        own = items.c.conversation_id == row.id
        connection.execute(delete(items).where(own, items.c.body.is_(None)))
        taken = {
            found.decode()
            for batch in _batches(item["id"] for item in added if item.get("id"))
            for found in connection.scalars(select(items.c.id).where(own, items.c.id.in_(batch)))
        }
        kept = with_ids(added, taken)
        rows = [_as_row(item, row.id, place) for place, item in enumerate(kept, row.next_position)]
        size, length = sum(len(each["body"]) for each in rows), row.length + len(rows)
        if check:
            check(length, row.size + size)
        if rows:
            connection.execute(insert(items), rows)
        following = row.next_position + len(rows)
        _change(connection, row, size=row.size + size, length=length, next_position=following)
        return kept, size

    async def history(self, conversation: str, owner: str) -> tuple[list[Item], int] | None:
        """All its items, and its bytes."""

        def work(connection: Connection) -> tuple[list[Item], int] | None:
            present = (items.c.conversation_id == _safe(conversation)) & items.c.body.is_not(None)
            bodies = connection.scalars(
                select(items.c.body).where(present).order_by(items.c.position)
            ).all()
            # Afterwards, so that one deleted meanwhile does not pass for an empty one.
            row = self._row(connection, conversation, owner)
            return row and (list(map(decode_stored, bodies)), row.size)

        return await self._database.read(work)

    async def position(self, conversation: str, item: str) -> int | None:
        """Also of an item that has just been deleted, so that paging can go on past it."""
        finding = select(items.c.position).where(_item(conversation, item))
        found: int | None = await self._database.read(lambda c: c.scalar(finding))
        return found

    async def between(
        self, conversation: str, low: int | None, high: int | None, most: int, *, newest: bool
    ) -> list[Item]:
        """The oldest or the newest that lie between two positions, in that order."""
        place = items.c.position
        finding = select(items.c.body).where(
            items.c.conversation_id == conversation,
            items.c.listed,
            *([] if low is None else [place > low]),
            *([] if high is None else [place < high]),
        )
        finding = finding.order_by(place.desc() if newest else place).limit(most)
        return await self._database.read(
            lambda connection: list(map(decode_stored, connection.scalars(finding)))
        )

    async def item(self, conversation: str, item: str) -> Item | None:
        finding = select(items.c.body).where(_item(conversation, item), items.c.listed)
        body = await self._database.read(lambda connection: connection.scalar(finding))
        return await asyncio.to_thread(decode_stored, body) if body else None

    async def delete_item(self, conversation: str, item: str, owner: str) -> bool:
        def work(connection: Connection) -> bool:
            row, meant = self._lock(connection, conversation, owner), _item(conversation, item)
            finding = select(func.length(items.c.body)).where(meant, items.c.listed)
            if row is None or (size := connection.scalar(finding)) is None:
                return False
            connection.execute(update(items).where(meant).values(body=None, listed=False))
            _change(connection, row, size=row.size - size, length=row.length - 1)
            return True

        return await self._database.write(work)

    def find(self, connection: Connection, ids: Iterable[str], owner: str) -> dict[str, Item]:
        """Items of any of the owner's conversations, by ids that a server made."""
        present = select(items.c.id, items.c.body).join(conversations).where(items.c.listed)
        return {
            row.id.decode(): decode_stored(row.body)
            for batch in _batches(filter(_OUR_ID.fullmatch, ids))
            for row in connection.execute(present.where(self._alive(owner), items.c.id.in_(batch)))
        }

    def _alive(self, owner: str) -> Any:
        fresh = conversations.c.updated_at >= time.time() - self._max_age
        return fresh & open_to(conversations.c.owner, owner)

    def _visible(self, conversation: str, owner: str) -> Any:
        return (conversations.c.id == _safe(conversation)) & self._alive(owner)

    def _row(self, connection: Connection, conversation: str, owner: str) -> Any:
        finding = select(conversations).where(self._visible(conversation, owner))
        return connection.execute(finding).first()

    def _lock(self, connection: Connection, conversation: str, owner: str) -> Any:
        """Other writers, on any server, wait from here to the end of the transaction."""
        finding = select(conversations).where(self._visible(conversation, owner))
        return connection.execute(finding.with_for_update()).first()


def with_ids(added: Iterable[Item], taken: set[str]) -> list[Item]:
    """An item keeps its own if that is fit for a path and not in `taken`, which it joins."""
    kept = []
    for item in added:
        if not _ID.fullmatch(own := item.get("id") or "") or own in taken:
            own = f"{id_prefix(item)}_{secrets.token_hex(20)}"
        taken.add(own)
        kept.append(item | {"id": own})
    return kept


def _safe(given: str) -> str:
    """PostgreSQL refuses some characters even in a comparison."""
    return given if _ID.fullmatch(given) else ""


def _item(conversation: str, item: str) -> Any:
    return (items.c.conversation_id == _safe(conversation)) & (items.c.id == _safe(item).encode())


def _batches(ids: Iterable[str]) -> Iterator[list[bytes]]:
    encoded = [each.encode() for each in ids]
    return (encoded[start : start + _BATCH] for start in range(0, len(encoded), _BATCH))


def _change(connection: Connection, row: Any, **values: Any) -> None:
    changing = update(conversations).where(conversations.c.id == row.id)
    connection.execute(changing.values(updated_at=time.time(), **values))


def _as_row(item: Item, conversation: str, position: int) -> dict[str, Any]:
    return {
        "conversation_id": conversation,
        "position": position,
        "id": item["id"].encode(),
        "listed": item["type"] not in _UNLISTED,
        "body": encode_stored(item),
    }


def _as_object(row: Any) -> Json:
    return {
        "id": row.id,
        "object": "conversation",
        "created_at": int(row.created_at),
        "metadata": msgspec.json.decode(row.body),
    }
