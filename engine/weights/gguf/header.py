"""A GGUF model's metadata, and where its tensors lie, over all its parts."""

import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from tokenlane.pipeline.errors import ConfigError

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", re.IGNORECASE)
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_SIZES = {kind: scalar().nbytes for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}


class TensorPlace(NamedTuple):
    file: str
    offset: int
    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order


def parts_of(file: Path) -> list[Path]:
    """Given any part of a split model, all of them."""
    parts = [file]
    if named := _PART.fullmatch(file.name):
        stem, count = named.groups()
        parts = [file.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
    for part in parts:
        if not part.is_file():
            raise ConfigError(f"there is no file `{part}`")
    return parts


def read_header(parts: list[Path]) -> tuple[dict[str, Any], dict[str, TensorPlace]]:
    metadata: dict[str, Any] = {}
    tensors = {}
    for part in parts:
        try:
            _check_lengths(part)
            reader = gguf.GGUFReader(part)
            metadata = {name: field.contents() for name, field in reader.fields.items()} | metadata
        except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
            raise ConfigError(f"`{part.name}` is cut short or damaged ({error})") from None
        for each in reader.tensors:
            shape = tuple(reversed(each.shape.tolist()))
            tensors[each.name] = TensorPlace(
                str(part), int(each.data_offset), each.tensor_type.name, shape
            )
    if metadata.get("split.count", 1) > len(parts):
        raise ConfigError(
            "it is one of several parts, whose names must end in `-0000N-of-0000M.gguf`"
        )
    return metadata, tensors


def _check_lengths(file: Path) -> None:
    """The reader believes an array's length, and would loop for hours over a damaged one."""
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def skip(at: int, kind: int) -> int:
            if kind == _STRING:
                return at + 8 + int(struct.unpack_from("<Q", data, at)[0])
            if kind != _ARRAY:
                return at + _SIZES[gguf.GGUFValueType(kind)]
            kind, count = struct.unpack_from("<IQ", data, at)
            at += 12
            if count > len(data) - at:
                raise ValueError("an array is longer than the file")
            if kind in _SIZES:
                return at + int(count) * _SIZES[gguf.GGUFValueType(kind)]
            for _ in range(count):
                at = skip(at, kind)
            return at

        magic, version, _, keys = struct.unpack_from("<4sIQQ", data)
        if magic != b"GGUF" or version not in (2, 3):
            raise ConfigError("it is not a little-endian GGUF file of version 2 or 3")
        at = 24
        for _ in range(keys):
            at = skip(at, _STRING)
            at = skip(at + 4, struct.unpack_from("<I", data, at)[0])
        if at > len(data):
            raise ValueError("it ends in its metadata")
