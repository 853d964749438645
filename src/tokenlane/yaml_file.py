"""Reads a YAML file into a struct, with faults that name the line and the key."""

import json
import os
import re
import secrets
import sys
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.faults import explain
from tokenlane.pipeline.utf16 import whole_characters

T = TypeVar("T")

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}\n]*))?\}")
_JSON_EXPONENT = re.compile(r"-?[\d.]+[eE][-+]?\d+")
_RAW_ONLY_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def read_yaml(file: Path, kind: type[T]) -> T:
    try:
        data = file.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        document = _Document(text)
        try:
            return msgspec.convert(document.value or {}, kind, strict=False)
        except msgspec.ValidationError as error:
            raise document.explain(error, kind) from None
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}, line {line}: save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = " ".join(filter(None, (error.context, error.problem)))
        # An unquoted secret that begins with `*` or `!` reads as one of these.
        cause = re.sub(r"(alias|tag|tag handle) '.*", r"\1; put such a value in quotes", cause)
        raise ConfigError(f"{file}, line {line}: {cause}") from None
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        raise ConfigError(f"{file}: a value cannot be read: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{file}, {error}") from None


def as_yaml(value: object) -> str:
    """Text that `read_yaml` reads as this value, with each string on one line."""

    class Dumper(yaml.SafeDumper):
        def represent_scalar(
            self, tag: str, value: Any, style: str | None = None
        ) -> yaml.ScalarNode:
            is_plain = not tag.endswith(":str") or value.isidentifier()
            return super().represent_scalar(tag, value, style if is_plain else '"')

    text = yaml.dump(value, Dumper=Dumper, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    return _VARIABLE.sub(r"$\g<0>", text)


def _is_json(text: str) -> bool:
    try:
        json.loads(_VARIABLE.sub("0", text))
    except ValueError:
        return False
    return True


class _Document:
    """The file's nodes, kept to find the line of a fault."""

    def __init__(self, text: str) -> None:
        # Variables are expanded after parsing, so that no value can change the file's structure.
        # Until then they are plain words, since braces would not parse inside `{...}`.
        self._variables: list[re.Match[str]] = []
        self._word = f"v{secrets.token_hex(8)}"
        self._lines: dict[str, int] = {}
        self._visited: set[int] = set()
        self._is_json = _is_json(text)
        if self._is_json:  # PyYAML reads YAML 1.1, of which JSON is not quite a subset.
            text = _RAW_ONLY_IN_JSON.sub(lambda x: f"\\u{ord(x[0]):04x}", text.replace("\t", " "))
        loader = yaml.SafeLoader(_VARIABLE.sub(self._hide, text))
        root = loader.get_single_node()
        if root is not None:
            self._visit(root, "")
        self.value = root and loader.construct_document(root)

    def explain(self, error: msgspec.ValidationError, kind: type) -> ConfigError:
        path, cause = explain(error, kind)
        begun = (n for key, n in self._lines.items() if key.startswith(path.removesuffix("…")))
        line = self._lines.get(path.removesuffix("[...]")) or next(begun, 1)
        return ConfigError(f"line {line}, `{path or 'the top level'}`: {cause}")

    def _hide(self, variable: re.Match[str]) -> str:
        self._variables.append(variable)
        return f"{self._word}{len(self._variables) - 1}_"

    def _visit(self, node: yaml.Node, path: str) -> None:
        line = self._lines.setdefault(path, node.start_mark.line + 1)
        if id(node) in self._visited:  # an alias
            return
        self._visited.add(id(node))
        if isinstance(node, yaml.ScalarNode):
            place = f"line {line}, `{path or 'the top level'}`"
            if self._is_json and not node.style and _JSON_EXPONENT.fullmatch(node.value):
                node.tag = "tag:yaml.org,2002:float"
            expanded = re.sub(
                rf"{self._word}(\d+)_",
                lambda m: _expand(self._variables[int(m[1])], place),
                node.value,
            )
            node.value = whole_characters(expanded, place)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._visit(item, f"{path}[{index}]")
        else:
            for key, item in node.value:
                if isinstance(key, yaml.ScalarNode):
                    self._visit(key, path)
                inner, line = f"{path}.{key.value}".lstrip("."), key.start_mark.line + 1
                if inner in self._lines and key.value != "<<":
                    first = self._lines[inner]
                    raise ConfigError(
                        f"line {line}, `{inner}`: a duplicate of the key on line {first}"
                    )
                self._lines[inner] = line
                self._visit(item, inner)


def _expand(variable: re.Match[str], place: str) -> str:
    escaped, name, default = variable.groups()
    if escaped:
        return variable[0][1:]
    value = os.environ.get(name) if default is None else os.environ.get(name) or default
    if value is None:
        raise ConfigError(f"{place}: the environment variable {name} is not set")
    return str(value)
