"""The public surface, a fact to a line. Run it to print them: python tests/support/surface.py"""

import argparse
import enum
import inspect
import re
import tempfile
from importlib.metadata import entry_points
from typing import get_args

import msgspec

import tokenlane
import tokenlane.testing
from tokenlane.apis.app import create_app
from tokenlane.apis.settings import ApiSettings
from tokenlane.cli import _parser
from tokenlane.commands.schema import deployment_schema
from tokenlane.deployment import StoreConfig
from tokenlane.wiring import open_store


def parameters(name, function):
    """A new parameter adds a line, and changes one only if callers would have to change."""
    listed = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    for place, each in enumerate(listed):
        yield f"{name}({each.name}) {'by name' if each.kind is each.KEYWORD_ONLY else place}"
    needed = [x.name for x in listed if x.default is x.empty and x.kind != x.VAR_KEYWORD]
    waited = "async " if inspect.iscoroutinefunction(function) else ""
    yield f"{waited}{name} needs ({', '.join(needed)})"


def members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        return
    if issubclass(kind, msgspec.Struct) or inspect.isfunction(kind.__init__):
        yield from parameters(name, kind)
    if kind.__dict__.get("__abstractmethods__"):
        yield f"{name} must have {', '.join(sorted(kind.__abstractmethods__))}"
    for owner in kind.__mro__:
        if owner.__module__.startswith("tokenlane"):
            for member in {**vars(owner), **inspect.get_annotations(owner)}:
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    value = getattr(kind, member, None)
                    if inspect.isfunction(value) or inspect.ismethod(value):
                        yield from parameters(f"{name}.{member}", value)


def python_names():
    for module in (tokenlane, tokenlane.testing):
        for short in module.__all__:
            yield (name := f"{module.__name__}.{short}")
            if inspect.isclass(value := getattr(module, short)):
                yield from members(name, value)
            yield from (f"{name} may be {getattr(x, '__name__', x)}" for x in get_args(value))


def flags():
    (commands,) = (x for x in _parser()._actions if isinstance(x, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"flag {command} {flag}{'' if action.nargs == 0 else ' VALUE'}"


def keys(path, schema, whole):
    if "$ref" in schema:
        schema = whole["$defs"][schema["$ref"].rpartition("/")[2]]
    yield from (f"key {path}: {value}" for value in schema.get("enum", ()))
    for name, each in schema.get("properties", {}).items():
        yield f"key {path}.{name}"
        yield from keys(f"{path}.{name}", each, whole)
    for each in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from keys(path, each, whole)


def deployment_keys():
    in_a_chain = re.compile(
        r"models\.(input\.\w+|output|middleware)[.:]"
    )  # Each step is listed once, below.
    own = keys("deployment", schema := deployment_schema(), schema)
    yield from (line for line in own if not in_a_chain.search(line))
    for group in ("processors", "middleware", "executors", "formats"):
        for point in entry_points(group=f"tokenlane.{group}"):
            yield f"built-in {group} {point.name}"
            if options := getattr(point.load(), "options_type", None):
                yield from keys(point.name, schema := msgspec.json.schema(options), schema)


def routes_and_metrics():
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(StoreConfig(url=f"sqlite:///{folder}/store.db"))
        app = create_app([], store, ApiSettings()).app
        store.close()
    for route in app.routes:
        yield from (f"route {x} {route.path_format}" for x in route.methods - {"OPTIONS"})
    for line in app.state.metrics.text().decode().splitlines():
        if line.startswith("# TYPE tokenlane:"):
            yield f"metric {line.removeprefix('# TYPE ')}"


def surface():
    return {*python_names(), *flags(), *deployment_keys(), *routes_and_metrics()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
