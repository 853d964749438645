"""Values from the command line, laid over those of the deployment file."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
import yaml

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.faults import explain
from tokenlane.pipeline.utf16 import whole_characters

T = TypeVar("T")


class Override(NamedTuple):
    flag: str  # for messages, which never show the value, since it may be a secret
    path: tuple[str, ...]  # keys, and places in lists
    readings: tuple[Any, ...]  # of the value: the first that suits the key is taken

    @classmethod
    def parse(cls, assignment: str) -> "Override":
        """`key.path=value`, with the value in YAML."""
        key, equals, text = assignment.partition("=")
        path = tuple(re.findall(r"[^.\[\]\s]+", key))
        if not (equals and path):
            raise ConfigError("--set takes key.path=value, such as `server.limits.queue=100`")
        readings: tuple[Any, ...] = (text,)
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            readings = (yaml.safe_load(text), text)
        with suppress(ValueError, RecursionError):  # PyYAML refuses its tabs, and misreads 1e-5.
            readings = (json.loads(text), text) if text.startswith(("{", "[")) else readings
        return cls(f"--set {key}", path, readings)

    def apply(self, settings: T, within: Sequence[str] = ()) -> T:
        faults = []
        for path, value in (self._mended([[*within, *self.path], x]) for x in self.readings):
            try:
                changed = self._assign(msgspec.to_builtins(settings), path, value)
                return msgspec.convert(changed, type(settings), strict=False)
            except msgspec.ValidationError as error:
                faults.append(explain(error, type(settings))[1])
        raise ConfigError(f"{self.flag}: {faults[0]}")

    def _mended(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._mended(key): self._mended(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._mended, value))
        return whole_characters(value, self.flag) if isinstance(value, str) else value

    def _assign(self, node: Any, path: Sequence[str], value: Any) -> Any:
        if not path:
            return value
        key, *rest = path
        if not isinstance(node, list):
            node = node if isinstance(node, dict) else {}
            return node | {key: self._assign(node.get(key), rest, value)}
        if not key.isdecimal() or (index := int(key)) > len(node):
            raise ConfigError(f"{self.flag}: `{key}` is no place in a list of {len(node)}")
        own = node[index] if index < len(node) else None  # One past the end appends.
        return [*node[:index], self._assign(own, rest, value), *node[index + 1 :]]
