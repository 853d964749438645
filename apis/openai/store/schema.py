"""The tables of responses and conversations."""

import re

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    UniqueConstraint,
)

_ID = re.compile(r"[\w-]{1,64}", re.ASCII)

metadata = MetaData()

settings = Table(
    "tokenlane_settings",
    metadata,
    Column("version", Integer, nullable=False),
    Column("encryption_key", LargeBinary, nullable=False),
)

# Hashes of API keys that have had a name, each with the owner that stands for that name.
named_keys = Table(
    "tokenlane_named_keys",
    metadata,
    Column("key", String(64), primary_key=True),
    Column("owner", String(64), nullable=False, index=True),
)

# A conversation is a chain of items, each named by a hash of all that leads up to it. So turns
# share their history, even when a client sends it again instead of `previous_response_id`.
items = Table(
    "tokenlane_items",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("parent", LargeBinary, ForeignKey("tokenlane_items.key"), index=True),
    Column("id", LargeBinary, nullable=False, index=True),
    Column("generated", Boolean, nullable=False),  # by the model, rather than sent by a client
    Column("size", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),  # as `encode_stored` writes it
    Column("owner", String(64), nullable=False, server_default=""),
)

responses = Table(
    "tokenlane_responses",
    metadata,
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
    metadata,
    Column(
        "response_id", String(64), ForeignKey(responses.c.id, ondelete="CASCADE"), primary_key=True
    ),
    Column("last_number", Integer, primary_key=True),
    Column("body", LargeBinary, nullable=False),  # an array, as `encode_stored` writes it
)

conversations = Table(
    "tokenlane_conversations",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False, index=True),  # Its age counts from here.
    Column("length", Integer, nullable=False, default=0),
    Column("next_position", BigInteger, nullable=False, default=0),
    Column("size", BigInteger, nullable=False),  # with its items
    Column("body", LargeBinary, nullable=False),  # its metadata, as JSON
)

# Not chains, because any item can be deleted and a page is read without the rest.
conversation_items = Table(
    "tokenlane_conversation_items",
    metadata,
    Column(
        "conversation_id",
        String(64),
        ForeignKey(conversations.c.id, ondelete="CASCADE"),
        primary_key=True,
    ),
    Column("position", BigInteger, primary_key=True),
    Column("id", LargeBinary, nullable=False),
    Column("listed", Boolean, nullable=False),
    # As in `items`. A deleted item has none, and stays as a cursor until the next is added.
    Column("body", LargeBinary),
    UniqueConstraint("id", "conversation_id"),
)


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))
