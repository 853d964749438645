"""Stored files, in chunks, so that none is ever whole in memory or in one transaction."""

import asyncio
import io
import time
from collections.abc import AsyncIterable, AsyncIterator
from functools import partial
from typing import IO, Any

from sqlalchemy import Connection, case, delete, exists, func, insert, select, update

from tokenlane.apis.openai.store.batch_schema import (
    UNFINISHED,
    batches,
    file_chunks,
    files,
    new_id,
    page_of,
)
from tokenlane.apis.openai.store.database import Database
from tokenlane.apis.openai.store.owners import open_to, owned_by
from tokenlane.apis.openai.store.schema import is_id
from tokenlane.pipeline.attachment import StoredFile
from tokenlane.pipeline.errors import RequestError, ServerError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.sizes import format_size

CHUNK_BYTES = 1 << 20

_LEAST_BYTES = 1024  # that a file counts for, so that their number is bounded too
_WRITING_SECONDS = 600  # With no new chunk for so long, its writer has died.
_DELETED_AT_ONCE = 16


class Files:
    """An owner finds its own and those with none, and may keep `max_size` bytes."""

    def __init__(self, database: Database, *, max_age: float, max_size: int) -> None:
        self.database, self._max_age, self._max_size = database, max_age, max_size

    async def create(
        self, chunks: AsyncIterable[bytes], size: int, name: str, purpose: str, owner: str
    ) -> str:
        """It stays hidden until `publish`. The room for `size` bytes is taken first."""
        file_id = new_id("file-")

        def reserve(connection: Connection) -> None:
            if purpose != "batch_output":  # Its room was taken by the results that it holds.
                self.check_room(connection, owner, max(size, _LEAST_BYTES))
            now = time.time()
            row = {"owner": owner, "purpose": purpose, "size": size, "name": name.encode()}
            times = {"created_at": now, "expires_at": now + _WRITING_SECONDS}
            connection.execute(insert(files).values(id=file_id, visible=False, **row, **times))

        def append(connection: Connection, number: int, data: bytes) -> None:
            connection.execute(
                insert(file_chunks), {"file_id": file_id, "number": number, "data": data}
            )
            _update(connection, file_id, expires_at=time.time() + _WRITING_SECONDS)

        await self.database.write(reserve)
        number = 0
        async for chunk in chunks:
            await self.database.write(partial(append, number=number, data=chunk))
            number += 1
        return file_id

    def publish(self, connection: Connection, file_id: str, seconds: float | None) -> Json:
        lifetime = min(seconds or self._max_age, self._max_age)
        return _shown(
            _update(connection, file_id, visible=True, expires_at=files.c.created_at + lifetime)
        )

    async def upload(
        self, file: IO[bytes], size: int, name: str, purpose: str, owner: str, seconds: float | None
    ) -> Json:
        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk

        file_id = await self.create(chunks(), size, name, purpose, owner)
        return await self.database.write(lambda c: self.publish(c, file_id, seconds))

    def room(self, connection: Connection, owner: str) -> int:
        counted = case((files.c.size > _LEAST_BYTES, files.c.size), else_=_LEAST_BYTES)
        kept = owned_by(files.c.owner, owner) & ((files.c.expires_at > time.time()) | _IN_USE)
        kept &= files.c.visible | (files.c.purpose != "batch_output")  # Its batch still counts.
        running = owned_by(batches.c.owner, owner) & batches.c.status.in_(UNFINISHED)
        used = (
            select(func.sum(counted)).where(kept),
            select(func.sum(batches.c.size)).where(running),
        )
        return self._max_size - sum(int(connection.scalar(query) or 0) for query in used)

    def check_room(self, connection: Connection, owner: str, size: int) -> None:
        if connection.dialect.name == "postgresql":  # SQLite has only one writer anyway.
            connection.execute(select(func.pg_advisory_xact_lock(func.hashtext(owner))))
        if self.room(connection, owner) < size:
            raise self.no_room()

    def no_room(self) -> RequestError:
        limit = f"{format_size(self._max_size)} (`store.max_files_size`)"
        message = f"This API key's files would be over their limit of {limit}. Delete some."
        return RequestError(message, code="limit_exceeded", status=413)

    async def get(self, file_id: str, owner: str) -> Json | None:
        row = await self.database.read(lambda c: find_file(c, file_id, owner))
        return row and _shown(row)

    async def page(
        self, owner: str, purpose: str | None, after: str | None, limit: int, *, newest_first: bool
    ) -> list[Json]:
        query = select(files).where(
            _open_to(owner), *([files.c.purpose == purpose] if purpose else ())
        )
        query = page_of(query, files, after, limit, newest_first=newest_first)
        return await self.database.read(lambda c: list(map(_shown, c.execute(query))))

    def open(self, file_id: str, size: int) -> io.BufferedReader:
        """Reading it blocks."""
        return io.BufferedReader(_ChunkReader(self.database, file_id, size), CHUNK_BYTES)

    def read(self, file_id: str, owner: str, most: int) -> StoredFile | None:
        """It blocks, and stops one byte past `most`."""
        row = self.database.read_blocking(lambda c: find_file(c, file_id, owner))
        if row is None:
            return None
        with self.open(file_id, row.size) as file:
            return StoredFile(bytes(row.name).decode(), file.read(min(row.size, most + 1)))

    async def delete(self, file_id: str, owner: str) -> bool:
        """A batch that runs from it keeps its content until that is over."""

        def hide(connection: Connection) -> bool:
            found = find_file(connection, file_id, owner)
            return bool(found and _update(connection, file_id, visible=False, expires_at=0))

        if found := await self.database.write(hide):
            await self.sweep(files.c.id == file_id)
        return found

    async def sweep(self, *conditions: Any) -> None:
        """Removes the expired, the deleted and the half-written, in short transactions."""
        over = select(files.c.id).where(files.c.expires_at < time.time(), ~_IN_USE, *conditions)

        def remove_some(connection: Connection, file_id: str) -> bool:
            own = file_chunks.c.file_id == file_id
            some = select(file_chunks.c.number).where(own).limit(_DELETED_AT_ONCE)
            removing = delete(file_chunks).where(own, file_chunks.c.number.in_(some))
            if not (more := connection.execute(removing).rowcount == _DELETED_AT_ONCE):
                connection.execute(delete(files).where(files.c.id == file_id))
            return more

        for file_id in await self.database.read(lambda c: c.scalars(over).all()):
            while await self.database.write(partial(remove_some, file_id=file_id)):
                pass


_IN_USE = exists().where(batches.c.status.in_(UNFINISHED), batches.c.input_file_id == files.c.id)


def find_file(connection: Connection, file_id: str, owner: str, *, lock: bool = False) -> Any:
    query = select(files).where(files.c.id == file_id, _open_to(owner))
    return (
        connection.execute(query.with_for_update() if lock else query).first()
        if is_id(file_id)
        else None
    )


def _open_to(owner: str) -> Any:
    return files.c.visible & open_to(files.c.owner, owner) & (files.c.expires_at > time.time())


def _update(connection: Connection, file_id: str, **values: Any) -> Any:
    changing = update(files).where(files.c.id == file_id).values(**values)
    return connection.execute(changing.returning(files)).first()


def _shown(row: Any) -> Json:
    return {
        "id": row.id,
        "object": "file",
        "bytes": row.size,
        "created_at": int(row.created_at),
        "expires_at": int(row.expires_at),
        "filename": bytes(row.name).decode(),
        "purpose": row.purpose,
        "status": "processed",
    }


class _ChunkReader(io.RawIOBase):
    """Raises if the file is deleted under it, so that a part is never taken for the whole."""

    def __init__(self, database: Database, file_id: str, size: int) -> None:
        self.database, self._file_id, self._unfetched = database, file_id, size
        self._number, self._chunk = 0, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (count := self._chunk.readinto(buffer)) or not self._unfetched:
            return count
        place = (file_chunks.c.file_id == self._file_id, file_chunks.c.number == self._number)
        query = select(file_chunks.c.data).where(*place)
        if (data := self.database.read_blocking(lambda c: c.scalar(query))) is None:
            raise ServerError(
                "The file was deleted while it was being read.", code="file_not_found"
            )
        self._number, self._chunk = self._number + 1, io.BytesIO(data)
        self._unfetched -= len(data)
        return self._chunk.readinto(buffer)
