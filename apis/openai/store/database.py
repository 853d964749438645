"""Connections and transactions, kept off the event loop."""

import asyncio
import logging
import random
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError, SQLAlchemyError

from tokenlane.apis.openai.store.migrations import migrate
from tokenlane.pipeline.errors import ConfigError, ServerError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 4
_TRIES, _FIRST_PAUSE_SECONDS = 10, 0.002
_WAIT_SECONDS = 10
_OLDEST_SQLITE = (3, 35)  # the first with RETURNING, without which nothing would be deleted


def resolve_url(url: str | None, base: Path = Path()) -> URL:
    """A relative SQLite path is taken from `base`. With no URL: the user's data folder."""
    if url is None:
        return URL.create(
            "sqlite", database=str(platformdirs.user_data_path("tokenlane") / "responses.db")
        )
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = URL.create("")
    if parsed.drivername == "sqlite" and parsed.database and parsed.database != ":memory:":
        return parsed.set(database=str((base / Path(parsed.database).expanduser()).absolute()))
    if parsed.get_backend_name() in ("postgres", "postgresql"):
        return parsed.set(drivername="postgresql+psycopg")
    raise ConfigError("`store.url` must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME")


class Database:
    """Runs a function as one transaction, in a thread."""

    def __init__(self, url: URL) -> None:
        try:
            self._engine = (
                _open_sqlite(url) if url.drivername == "sqlite" else _open_postgresql(url)
            )
            self._writer = self._engine.execution_options(writes=True)
            with self._writer.begin() as connection:
                self.encryption_key = migrate(connection)
        except ImportError:
            raise ConfigError(
                "PostgreSQL needs the `postgres` extra: pip install '.[postgres]'"
            ) from None
        except (OSError, SQLAlchemyError, ConfigError) as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
            raise ConfigError(f"cannot open the store (`store.url`) at {url!r}: {cause}") from error
        # Apart, so that writers who wait for a lock hold up no reader.
        self._reads = ThreadPoolExecutor(_THREADS, "store-read")
        self._writes = ThreadPoolExecutor(_THREADS, "store-write")
        self._urgent_writes = ThreadPoolExecutor(1, "store-urgent")

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await asyncio.wrap_future(self._reads.submit(self._run, self._engine, work))

    def read_blocking(self, work: Callable[[Connection], T]) -> T:
        return self._run(self._engine, work)

    async def write(self, work: Callable[[Connection], T], *, urgent: bool = False) -> T:
        """Returns once the transaction is committed. An `urgent` one queues behind no other."""
        threads = self._urgent_writes if urgent else self._writes
        return await asyncio.wrap_future(threads.submit(self._run, self._writer, work))

    def close(self) -> None:
        self._reads.shutdown()
        self._writes.shutdown()
        self._urgent_writes.shutdown()
        self._engine.dispose()

    def _run(self, engine: Engine, work: Callable[[Connection], T], tries: int = _TRIES) -> T:
        try:
            with engine.begin() as connection:
                return work(connection)
        except SQLAlchemyError as error:
            # Another replica added or removed a shared item meanwhile.
            raced = isinstance(error, IntegrityError) or "deadlock" in str(error)
            if raced and tries > 1:
                # At random, or writers that collided would keep colliding.
                time.sleep(random.uniform(0, _FIRST_PAUSE_SECONDS * 2 ** (_TRIES - tries)))
                return self._run(engine, work, tries - 1)
            logger.error("The response store failed: %s", getattr(error, "orig", error))
            message = (
                "The response store cannot be read or written. The server's log has the cause."
            )
            raise ServerError(message, code="store_unavailable", status=503) from error


def _open_sqlite(url: URL) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise ConfigError(
            f"it needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}; use "
            "another build of Python, or PostgreSQL"
        )
    file = Path(str(url.database))
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        file.touch(0o600)  # It holds conversations and a key.
    engine = create_engine(url, hide_parameters=True, connect_args={"timeout": _WAIT_SECONDS})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # Left to itself, sqlite3 begins transactions too late.
        for pragma in (
            "journal_mode=WAL",
            "synchronous=FULL",
            "foreign_keys=ON",
            "secure_delete=FAST",
        ):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads first would fail, rather than wait, when it came to write.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _open_postgresql(url: URL) -> Engine:
    waits = {"connect_timeout": _WAIT_SECONDS, "tcp_user_timeout": _WAIT_SECONDS * 1000}
    return create_engine(url, hide_parameters=True, pool_pre_ping=True, connect_args=waits)
