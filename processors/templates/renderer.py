"""Renders a chat template with minijinja, to the text that transformers would give."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import minijinja


class TemplateError(Exception):
    """A template cannot be compiled, or fails on a conversation."""


class Template:
    """Compiled once; `render` may be called from several threads."""

    def __init__(self, source: str) -> None:
        self._environment = minijinja.Environment(
            trim_blocks=True, lstrip_blocks=True, debug=False, fuel=10_000_000
        )
        self._environment.add_global("raise_exception", _raise)
        self._environment.add_global("strftime_now", lambda f: datetime.now().strftime(f))
        self._environment.add_filter("tojson", _tojson)
        source = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", source)
        source = re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", source)
        try:
            self._environment.add_template("chat", source)
        except minijinja.TemplateError as error:
            raise TemplateError(str(error)) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._environment.render_template("chat", **variables)
        except minijinja.TemplateError as error:
            raise TemplateError(str(error)) from None


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
