"""Whose rows a caller may see. A name also gets what its keys stored before they had it."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select

from tokenlane.apis.openai.store.database import Database
from tokenlane.apis.openai.store.schema import named_keys


def owned_by(column: ColumnElement[Any], owner: str) -> ColumnElement[bool]:
    return (column == owner) | column.in_(
        select(named_keys.c.key).where(named_keys.c.owner == owner)
    )


def open_to(column: ColumnElement[Any], owner: str) -> ColumnElement[bool]:
    """What was stored with no key is open to all."""
    return (column == "") | owned_by(column, owner) if owner else column == ""


def present_owner(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return func.coalesce(
        select(named_keys.c.owner).where(named_keys.c.key == column).scalar_subquery(), column
    )


async def remember_names(database: Database, owners: Mapping[str, str]) -> None:
    """`owners` has each key's owner, under the one that it would have with no name."""
    wanted = {key: owner for key, owner in owners.items() if key != owner}
    listed = named_keys.c.key.in_(owners)

    def known(connection: Connection) -> dict[str, str]:
        return {row.key: row.owner for row in connection.execute(select(named_keys).where(listed))}

    def write(connection: Connection) -> None:
        connection.execute(delete(named_keys).where(listed))
        for key, owner in wanted.items():
            connection.execute(insert(named_keys).values(key=key, owner=owner))

    if owners and await database.read(known) != wanted:
        await database.write(write)
