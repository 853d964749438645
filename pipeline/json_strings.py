"""Decoding a JSON string that arrives in fragments."""

import json
import re

# The first half of a surrogate pair waits for what follows.
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4}|(?=[^\\]|\\[^u])))*+"
)


def read_characters(text: str) -> tuple[str, str]:
    """What stands before the closing quote or an unfinished escape, decoded, and the rest."""
    whole = _CHARACTERS.match(text)
    assert whole is not None
    return json.loads(f'"{whole[0]}"', strict=False), text[whole.end() :]
