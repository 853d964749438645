"""Brings any older store up to the current tables."""

import secrets
from collections.abc import Callable

from sqlalchemy import Connection, func, insert, select, update

from tokenlane.apis.openai.store.batch_schema import metadata
from tokenlane.apis.openai.store.schema import settings
from tokenlane.pipeline.errors import ConfigError

_MIGRATION_LOCK = 0x746F6B656E6C616E


def _add_owners(connection: Connection) -> None:
    for table in ("tokenlane_items", "tokenlane_responses"):
        connection.exec_driver_sql(
            f"ALTER TABLE {table} ADD COLUMN owner VARCHAR(64) NOT NULL DEFAULT ''"
        )


def _add_conversations_and_batches(connection: Connection) -> None:
    metadata.create_all(connection)  # It leaves alone the tables that exist.


# MIGRATIONS[n] takes a store from version n + 1 to n + 2. A new store is made from the
# tables, so change them and append a step here, together.
MIGRATIONS: list[Callable[[Connection], None]] = [_add_owners, _add_conversations_and_batches]


def migrate(connection: Connection) -> bytes:
    """Runs inside one transaction, and returns the store's encryption key."""
    current = len(MIGRATIONS) + 1
    if connection.dialect.name == "postgresql":  # Replicas may start at the same moment.
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    if not connection.dialect.has_table(connection, settings.name):
        metadata.create_all(connection)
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
