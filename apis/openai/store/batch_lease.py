"""One server's hold on a batch: all that it writes is refused once another has taken over."""

import io
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, delete, insert, select, update

from tokenlane.apis.openai.store.batch_schema import UNFINISHED, batch_results, batches, files
from tokenlane.apis.openai.store.database import Database
from tokenlane.apis.openai.store.files import CHUNK_BYTES, Files
from tokenlane.apis.openai.store.leases import LEASE_SECONDS
from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.json_object import Json

RESERVED_LINE_BYTES = 320  # Every line gets at least an error, even when there is no more room.


class LineResult(NamedTuple):
    """The answer to the request on one line of a batch's input."""

    line: int
    failed: bool
    body: bytes  # with its line break
    usage: Usage = Usage()


class LeaseLost(Exception):
    """Another server runs the batch now."""


def with_status(batch: Json, status: str) -> Json:
    return batch | {"status": status, f"{status}_at": int(time.time())}


def change_batch(
    connection: Connection, condition: Any, change: Callable[[Json], Json], **values: Any
) -> Json | None:
    """None if no batch meets the condition. Setting `lease` also renews it."""
    row = connection.execute(select(batches.c.body).where(condition).with_for_update()).first()
    if row is None:
        return None
    batch = change(msgspec.json.decode(row.body))
    values |= {"status": batch["status"], "body": msgspec.json.encode(batch)}
    if "lease" in values:
        values["lease_until"] = time.time() + LEASE_SECONDS if values["lease"] else 0
    connection.execute(update(batches).where(batches.c.id == batch["id"]).values(values))
    return batch


class BatchLease:
    """It lasts for as long as `save` keeps being called. Its writes may raise `LeaseLost`."""

    def __init__(
        self, database: Database, stored: Files, batch: Json, owner: str, token: str
    ) -> None:
        self._database, self._files, self._token = database, stored, token
        self.batch, self.owner = batch, owner  # as of the last write
        self.has_room = True  # for more results, among its owner's files
        self._own_results = batch_results.c.batch_id == batch["id"]

    async def open_input(self) -> io.BufferedReader:
        file_id = self.batch["input_file_id"]
        query = select(files.c.size).where(files.c.id == file_id)
        return self._files.open(
            file_id, await self._database.read(lambda c: c.scalars(query).one())
        )

    async def answered_lines(self) -> set[int]:
        query = select(batch_results.c.line).where(self._own_results)
        return await self._database.read(lambda c: set(c.scalars(query)))

    async def save(self, results: Sequence[LineResult]) -> None:
        """Results and their counts are committed together."""

        def work(connection: Connection) -> tuple[Json, bool]:
            size = batches.c.size + sum(len(x.body) - RESERVED_LINE_BYTES for x in results)
            batch = self._change(connection, partial(_counted, results=results), size=size)
            rows = [
                {"batch_id": batch["id"], "line": x.line, "failed": x.failed}
                | {"size": len(x.body), "body": _compressed(x.body)}
                for x in results
            ]
            if rows:
                connection.execute(insert(batch_results), rows)
            return batch, self._files.room(connection, self.owner) > 0

        self.batch, self.has_room = await self._database.write(work)

    async def begin_finalizing(self) -> None:
        def change(batch: Json) -> Json:
            return with_status(batch, "finalizing") if batch["status"] == "in_progress" else batch

        self.batch = await self._database.write(lambda c: self._change(c, change))

    async def write_files(self) -> dict[str, str]:
        """Hidden until `finish`. Returns their ids, under the batch's names for them."""
        made = {}
        for kind, failed in (("output", False), ("error", True)):
            places = select(batch_results.c.line, batch_results.c.size).order_by("line")
            sizes = await self._rows(places.where(batch_results.c.failed == failed))
            if total := sum(size for _, size in sizes):
                name, chunks = f"{self.batch['id']}_{kind}.jsonl", self._chunks(sizes, failed)
                made[f"{kind}_file_id"] = await self._files.create(
                    chunks, total, name, "batch_output", self.owner
                )
        return made

    async def finish(self, status: str, file_ids: dict[str, str]) -> None:
        """The files appear in the transaction that ends the batch."""

        def work(connection: Connection) -> None:
            self._change(connection, lambda batch: with_status(batch, status) | file_ids, size=0)
            lifetime = (self.batch["output_expires_after"] or {}).get("seconds")
            for file_id in file_ids.values():
                self._files.publish(connection, file_id, lifetime)
            connection.execute(delete(batch_results).where(self._own_results))

        await self._database.write(work)

    async def release(self) -> None:
        """So that another server need not wait for the lease to run out."""
        await self._database.write(lambda c: self._change(c, lambda batch: batch, lease=""))

    def _change(
        self, connection: Connection, change: Callable[[Json], Json], **values: Any
    ) -> Json:
        ours = (batches.c.id == self.batch["id"]) & (batches.c.lease == self._token)
        ours &= batches.c.status.in_(UNFINISHED)
        if (
            batch := change_batch(connection, ours, change, **{"lease": self._token} | values)
        ) is None:
            raise LeaseLost
        return batch

    async def _rows(self, query: Any) -> Sequence[Any]:
        return await self._database.read(lambda c: c.execute(query.where(self._own_results)).all())

    async def _chunks(self, sizes: Sequence[Any], failed: bool) -> AsyncIterator[bytes]:
        first, held = 0, 0
        for place, (line, size) in enumerate(sizes, 1):
            if (held := held + size) >= CHUNK_BYTES or place == len(sizes):
                wanted = batch_results.c.line.between(first, line) & (
                    batch_results.c.failed == failed
                )
                results = select(batch_results.c.size, batch_results.c.body).where(wanted)
                rows = await self._rows(results.order_by(batch_results.c.line))
                if sum(row.size for row in rows) != held:
                    raise LeaseLost
                for chunk in _file_chunks([row.body for row in rows]):
                    yield chunk
                first, held = line + 1, 0


def _compressed(result: bytes) -> bytes:
    """If it is long, since a database driver copies a value with the GIL held."""
    return zlib.compress(result, 1) if len(result) > CHUNK_BYTES else result


def _file_chunks(bodies: Sequence[bytes]) -> Iterator[bytes]:
    """Only the last can be compressed, since a long one ends its page."""
    *short, last = bodies
    if last.startswith(b"{"):
        yield b"".join(bodies)
        return
    reader = zlib.decompressobj()
    yield b"".join([*short, reader.decompress(last, CHUNK_BYTES)])
    while chunk := reader.decompress(reader.unconsumed_tail, CHUNK_BYTES):
        yield chunk


def _counted(batch: Json, results: Sequence[LineResult]) -> Json:
    counts, usage = batch["request_counts"], batch["usage"]
    added = sum((result.usage for result in results), Usage())
    counts["failed"] += (failed := sum(result.failed for result in results))
    counts["completed"] += len(results) - failed
    usage["input_tokens"] += added.prompt_tokens
    usage["input_tokens_details"]["cached_tokens"] += added.cached_tokens
    usage["output_tokens"] += added.completion_tokens
    usage["output_tokens_details"]["reasoning_tokens"] += added.reasoning_tokens
    usage["total_tokens"] += added.prompt_tokens + added.completion_tokens
    return batch
