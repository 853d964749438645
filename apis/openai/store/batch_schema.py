"""The tables of files and batches."""

import secrets
import time
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Select,
    String,
    Table,
)

from tokenlane.apis.openai.store.schema import metadata as metadata

UNFINISHED = ("validating", "in_progress", "finalizing", "cancelling")


files = Table(
    "tokenlane_files",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False, index=True),
    Column("purpose", String(32), nullable=False),
    Column("visible", Boolean, nullable=False),  # not while it is written, nor once it is deleted
    Column("expires_at", Double, nullable=False, index=True),
    Column("size", BigInteger, nullable=False),
    Column("name", LargeBinary, nullable=False),  # PostgreSQL's text can hold no NUL.
    Column("created_at", Double, nullable=False),
)

file_chunks = Table(
    "tokenlane_file_chunks",
    metadata,
    Column("file_id", String(64), ForeignKey(files.c.id, ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

batches = Table(
    "tokenlane_batches",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False, index=True),
    Column("status", String(16), nullable=False, index=True),
    Column("model", String, nullable=False),  # Only a server that has it may run the batch.
    Column("input_file_id", String(64), nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("lease", String(32), nullable=False),  # Only the holder of this may write results.
    Column("lease_until", Double, nullable=False),
    Column("size", BigInteger, nullable=False),  # of its results, and reserved for more
    Column("body", LargeBinary, nullable=False),  # JSON
)

# Its key is what keeps a line from being answered twice.
batch_results = Table(
    "tokenlane_batch_results",
    metadata,
    Column("batch_id", String(64), ForeignKey(batches.c.id, ondelete="CASCADE"), primary_key=True),
    Column("line", Integer, primary_key=True),
    Column("failed", Boolean, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),  # a line of a result file; under zlib if long
)


def new_id(prefix: str) -> str:
    """They sort by age, so a list can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(10)}"


def page_of(
    query: Select[Any], table: Table, after: str | None, limit: int, *, newest_first: bool
) -> Select[Any]:
    """With one more than `limit`, to tell whether more follow."""
    if after:
        query = query.where(table.c.id < after if newest_first else table.c.id > after)
    return query.order_by(table.c.id.desc() if newest_first else table.c.id).limit(limit + 1)
