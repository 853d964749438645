"""A part that stands in many places is one object in memory, but is written out at each."""

from typing import Any

import msgspec

from tokenlane.processors.constraints.budget import SchemaFault

_MOST_BYTES = 32 << 20  # Encoding holds the GIL.


def check_size(grammar: Any) -> None:
    """Raises `SchemaFault` if its JSON would be too large, without writing that."""
    sizes: dict[int, int] = {}

    def size(node: Any) -> int:
        if isinstance(node, str):
            return len(node) + 3
        if isinstance(node, int):
            return node.bit_length() // 3 + 2
        if not isinstance(node, dict | list | tuple):
            return 8
        if id(node) not in sizes:
            inside = sum(map(size, node.values())) if isinstance(node, dict) else 0
            sizes[id(node)] = 3 + inside + sum(map(size, node))
        return sizes[id(node)]

    if size(grammar) > _MOST_BYTES:
        raise SchemaFault(f"its grammar is over the limit of {_MOST_BYTES >> 20} MiB")


def encode_grammar(grammar: Any) -> bytes:
    check_size(grammar)
    return msgspec.json.encode(grammar)
