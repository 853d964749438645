"""Reading and writing amounts of memory."""

import re

from tokenlane.pipeline.errors import ConfigError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


def parse_size(setting: int | str, key: str) -> int:
    """In bytes."""
    if not (match := _SIZE.fullmatch(str(setting))):
        raise ConfigError(f"`{key}` must be a size such as `2GiB`, not `{setting}`")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} bytes"
