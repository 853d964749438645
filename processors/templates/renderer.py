"""Renders a chat template with minijinja, to the text that transformers would give."""

import json
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
import minijinja
import msgspec
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenlane.processors.templates.translator import Untranslatable, translate

# Within these, a rendering cannot hold the GIL for long or grow large, so it goes unwatched.
_SMALL_FUEL, _SMALL_BYTES = 500_000, 256 << 10
_HARMLESS_METHODS = frozenset(
    {"strip", "lstrip", "rstrip", "split", "startswith", "endswith", "replace", "lower", "upper"}
)
_LAZY = (Iterator, ItemsView, KeysView, ValuesView)
_plain_json = json.JSONEncoder(ensure_ascii=False).encode


class TemplateError(Exception):
    """A template cannot be compiled, or fails on a conversation."""


class OverLimit(Exception):
    """Rendering took too many steps, or wrote too much."""

    @classmethod
    def of_output(cls, characters: int) -> "OverLimit":
        return cls(f"over the limit of {characters} characters (`max_output` of `chat_template`)")


class Bounds(NamedTuple):
    fuel: int = 30_000_000  # Some real templates are quadratic in the number of messages.
    characters: int = 32 << 20


_USUAL = Bounds()


class Template:
    """Compiled once; `render` may be called from several threads."""

    def __init__(self, source: str) -> None:
        self.source = source
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        jinja.filters["tojson"] = _tojson
        self._globals = {
            "raise_exception": _raise,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "_python": _Python(jinja),
            "_dict_methods": dir(dict),
            "_undefined": _Box(jinja2.Undefined()),
            "_float": lambda text: _Box(float(text)),
        }
        try:
            tree = jinja.parse(source)
            self._translated = translate(tree)
            self._unwatched = self._environment(fuel=_SMALL_FUEL)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from None
        except (Untranslatable, minijinja.TemplateError) as error:
            raise TemplateError(str(error)) from None
        self.variables = frozenset(name.name for name in tree.find_all(nodes.Name))
        # As in transformers, these fail only the conversations that reach them.
        self.unknown = [
            f"line {use.lineno}: there is no {kind.__name__.lower()} `{use.name}`"
            for kind, known in ((nodes.Filter, jinja.filters), (nodes.Test, jinja.tests))
            for use in tree.find_all(kind)
            if use.name not in known
        ]

    def render(
        self,
        variables: Mapping[str, Any],
        bounds: Bounds = _USUAL,
        sizes: Mapping[str, int] | None = None,
    ) -> str:
        """`sizes` has the length in JSON of those variables for which it is known."""
        wanted = {name: value for name, value in variables.items() if name in self.variables}
        text = None
        if bounds.fuel >= _SMALL_FUEL and _is_small(wanted, sizes or {}):
            text = _run(self._unwatched, wanted)
        if text is None:
            watcher = _watcher(bounds.characters)
            text = _run(self._environment(fuel=bounds.fuel, finalizer=watcher), wanted)
        if text is None:
            raise OverLimit(f"over the limit of {bounds.fuel} steps (`fuel` of `chat_template`)")
        if len(text) > bounds.characters:
            raise OverLimit.of_output(bounds.characters)
        return text

    def _environment(self, **options: Any) -> minijinja.Environment:
        # `debug` would put the conversation into error messages.
        environment = minijinja.Environment(debug=False, globals=self._globals, **options)
        environment.add_template("template", self._translated)
        return environment


def _run(environment: minijinja.Environment, variables: Mapping[str, Any]) -> str | None:
    """None if the fuel ran out."""
    try:
        return environment.render_template("template", **variables)
    except (TemplateError, OverLimit, RecursionError):
        raise
    except Exception as error:
        if isinstance(error, minijinja.TemplateError) and error.kind == "OutOfFuel":
            return None
        raise TemplateError(str(error)) from None


def _is_small(variables: Mapping[str, Any], sizes: Mapping[str, int]) -> bool:
    known = sum(size for name, size in sizes.items() if name in variables)
    others = {name: value for name, value in variables.items() if name not in sizes}
    try:
        return known + len(msgspec.json.encode(others)) <= _SMALL_BYTES
    except (TypeError, ValueError, OverflowError):
        return False


def _watcher(most: int) -> Callable[[Any], Any]:
    """Counts what is written. Being Python, it also lets other threads have the GIL."""
    written = 0

    def watch(value: Any) -> Any:
        nonlocal written
        # Twice the limit, since text that a macro or a block writes is written again.
        if isinstance(value, str) and (written := written + len(value)) > 2 * most:
            raise OverLimit.of_output(most)
        return NotImplemented

    return watch


class _Generation(Extension):
    """`{% generation %}` marks text for training. Here it only makes a scope."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.With([nodes.Name("_", "store")], [nodes.Const(None)], body).set_lineno(line)


class _Box:
    """Carries a value through minijinja unconverted."""

    def __init__(self, value: Any) -> None:
        self._value = value


class _Python:
    """Does one operation for a translated template, inside Jinja2's sandbox."""

    def __init__(self, jinja: ImmutableSandboxedEnvironment) -> None:
        self._jinja = jinja
        self._context = jinja.from_string("").new_context()

    def __call__(self, kind: str, name: str, /, *operands: Any, **options: Any) -> list[Any]:
        jinja, context = self._jinja, self._context
        value, *rest = [x._value if type(x) is _Box else x for x in operands]
        if options:
            options = {key: x._value if type(x) is _Box else x for key, x in options.items()}
        # The sandbox and the filter machinery cost far more than these common calls themselves.
        if kind == "method" and type(value) is str and name in _HARMLESS_METHODS:
            return [getattr(value, name)(*rest, **options)]
        if kind == "filter" and name == "tojson":
            return [_tojson(value, *rest, **options)]
        if kind == "filter" and name == "trim" and type(value) is str:
            return [value.strip(*rest, *options.values())]
        if kind == "filter":
            result = jinja.call_filter(name, value, rest, options, context)
        elif kind == "test":
            result = jinja.call_test(name, value, rest, options, context)
        elif kind == "method":
            result = jinja.call(context, jinja.getattr(value, name), *rest, **options)
        elif kind == "attribute":
            result = jinja.getattr(value, name)
        else:
            result = value % rest[0]
        if isinstance(result, jinja2.Undefined):
            return []
        return [list(result) if type(result) is not str and isinstance(result, _LAZY) else result]


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """transformers' version: Python's own, with no HTML escapes."""
    if not (ensure_ascii or separators or sort_keys) and indent is None:
        return _plain_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
