"""The tables, and the migrations that bring any older store up to them."""

import secrets
from collections.abc import Callable

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    func,
    insert,
    select,
    update,
)

from tokenlane.pipeline.errors import ConfigError

_MIGRATION_LOCK = 0x746F6B656E6C616E

_metadata = MetaData()

settings = Table(
    "tokenlane_settings",
    _metadata,
    Column("version", Integer, nullable=False),
    Column("encryption_key", LargeBinary, nullable=False),
)

# A conversation is a chain of items, each named by a hash of all that leads up to it. So turns
# share their history, even when a client sends it again instead of `previous_response_id`.
items = Table(
    "tokenlane_items",
    _metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("parent", LargeBinary, ForeignKey("tokenlane_items.key"), index=True),
    Column("id", LargeBinary, nullable=False, index=True),
    Column("generated", Boolean, nullable=False),  # by the model, rather than sent by a client
    Column("size", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),  # JSON
    Column("owner", String(64), nullable=False, server_default=""),
)

responses = Table(
    "tokenlane_responses",
    _metadata,
    Column("id", String(64), primary_key=True),
    Column("created_at", Double, nullable=False, index=True),
    Column("status", String(16), nullable=False),
    Column("lease_until", Double),  # set while some server works on it in the background
    Column("last_input", LargeBinary, ForeignKey(items.c.key), index=True),
    Column("last_output", LargeBinary, ForeignKey(items.c.key), index=True),
    Column("size", BigInteger, nullable=False),  # with its events
    Column("body", LargeBinary, nullable=False),  # JSON, without `output`
    # Stands for an API key. Empty if it was stored without one, and then it is open to all.
    Column("owner", String(64), nullable=False, server_default=""),
)

events = Table(
    "tokenlane_events",
    _metadata,
    Column(
        "response_id", String(64), ForeignKey(responses.c.id, ondelete="CASCADE"), primary_key=True
    ),
    Column("last_number", Integer, primary_key=True),
    Column("body", LargeBinary, nullable=False),  # a JSON array
)


def _add_owners(connection: Connection) -> None:
    for table in ("tokenlane_items", "tokenlane_responses"):
        connection.exec_driver_sql(
            f"ALTER TABLE {table} ADD COLUMN owner VARCHAR(64) NOT NULL DEFAULT ''"
        )


# MIGRATIONS[n] takes a store from version n + 1 to n + 2. A new store is made from the tables
# above, so change them and append a step here, together.
MIGRATIONS: list[Callable[[Connection], None]] = [_add_owners]


def migrate(connection: Connection) -> bytes:
    """Runs inside one transaction, and returns the store's encryption key."""
    current = len(MIGRATIONS) + 1
    if connection.dialect.name == "postgresql":  # Replicas may start at the same moment.
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    if not connection.dialect.has_table(connection, settings.name):
        _metadata.create_all(connection)
        connection.execute(
            insert(settings).values(version=current, encryption_key=secrets.token_bytes(32))
        )
    version, key = connection.execute(select(settings.c.version, settings.c.encryption_key)).one()
    if version > current:
        raise ConfigError(
            f"it has version {version}, and this Tokenlane knows only up to {current}"
        )
    for number, step in enumerate(MIGRATIONS[version - 1 :], version + 1):
        step(connection)
        connection.execute(update(settings).values(version=number))
    return bytes(key)
