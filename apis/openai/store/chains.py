"""Conversations as chains of items that share their beginnings."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, insert, literal, select

from tokenlane.apis.http.long_json import json_pieces
from tokenlane.apis.openai.store.encoding import decode_stored, encode_stored
from tokenlane.apis.openai.store.owners import open_to
from tokenlane.apis.openai.store.schema import items, responses

Item = dict[str, Any]

_BATCH = 500


class ChainNode(NamedTuple):
    """An item at its place in a conversation. Its key covers all that came before it."""

    key: bytes
    parent: bytes | None
    item: Item
    generated: bool
    owner: str


def extend(
    chain: Sequence[ChainNode], added: Iterable[Item], owner: str = "", *, generated: bool = False
) -> list[ChainNode]:
    """An item with no id, or a taken one, gets one from its place, the same each time."""
    nodes, taken = list(chain), {node.item["id"] for node in chain}
    for item in added:
        parent = nodes[-1].key if nodes else None
        digest = blake2b(parent or b"", digest_size=20, key=owner.encode())
        for piece in json_pieces(item, "sorted"):
            digest.update(piece)
        key = digest.digest()
        if not item.get("id") or item["id"] in taken:
            item = item | {"id": f"{id_prefix(item)}_{key.hex()}"}
        taken.add(item["id"])
        nodes.append(ChainNode(key, parent, item, generated, owner))
    return nodes


def id_prefix(item: Item) -> str:
    return "msg" if item.get("type") == "message" else "item"


def _ancestors() -> Any:
    columns = (items.c.key, items.c.parent, items.c.body, items.c.generated, items.c.owner)
    found = (
        select(*columns, literal(0).label("depth"))
        .where(items.c.key == bindparam("last"))
        .cte(recursive=True)
    )
    found = found.union_all(
        select(*columns, found.c.depth + 1).where(items.c.key == found.c.parent)
    )
    return select(found).order_by(found.c.depth.desc())


_ANCESTORS = _ancestors()


def load(connection: Connection, last: bytes | None) -> list[ChainNode]:
    rows = connection.execute(_ANCESTORS, {"last": last}) if last else ()
    return [
        ChainNode(row.key, row.parent, decode_stored(row.body), row.generated, row.owner)
        for row in rows
    ]


def save(connection: Connection, chain: Sequence[ChainNode]) -> int:
    """Adds the nodes that are missing, even early ones deleted meanwhile. Returns their bytes."""
    known = 0
    for end in range(len(chain), 0, -_BATCH):
        places = {chain[i].key: i for i in range(max(end - _BATCH, 0), end)}
        if present := connection.scalars(select(items.c.key).where(items.c.key.in_(places))).all():
            known = max(places[key] for key in present) + 1
            break
    rows = list(map(as_row, chain[known:]))
    if rows:
        connection.execute(insert(items), rows)
    return sum(row["size"] for row in rows)


def as_row(node: ChainNode) -> dict[str, Any]:
    body = encode_stored(node.item)
    identity = {"key": node.key, "parent": node.parent, "id": node.item["id"].encode()}
    return identity | {
        "generated": node.generated,
        "owner": node.owner,
        "size": len(body),
        "body": body,
    }


def find(connection: Connection, ids: Sequence[str], owner: str) -> dict[str, Item]:
    """Only by ids that a server made. Those that clients choose recur in strangers' requests."""
    found = {}
    for start in range(0, len(ids), _BATCH):
        wanted = items.c.id.in_([each.encode() for each in ids[start : start + _BATCH]])
        for row in connection.execute(select(items).where(wanted, open_to(items.c.owner, owner))):
            if row.generated or row.id.decode().endswith(row.key.hex()):
                found[row.id.decode()] = decode_stored(row.body)
    return found


def prune(connection: Connection, last: bytes | None) -> int:
    """Removes a chain from its end back to the first item still in use. Returns the bytes freed."""
    children, freed = items.alias(), 0
    while last:
        unused = (
            ~exists().where(children.c.parent == last)
            & ~exists().where(responses.c.last_input == last)
            & ~exists().where(responses.c.last_output == last)
        )
        removing = (
            delete(items)
            .where((items.c.key == last) & unused)
            .returning(items.c.parent, items.c.size)
        )
        last, size = connection.execute(removing).first() or (None, 0)
        freed += size
    return freed
