"""tokenlane processors"""

import inspect
from argparse import Namespace

import msgspec

from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.middleware import Middleware
from tokenlane.pipeline.processor import Component, InputProcessor, OutputProcessor


def run(options: Namespace) -> int:
    for group in (registry.PROCESSORS, registry.MIDDLEWARE):
        for name in registry.installed(group):
            try:
                print(_describe(name, registry.find(group, name, Component)))
            except ConfigError as error:  # One broken plugin must not hide the others.
                print(f"{name}\n    {error}")
    return 0


def _describe(name: str, processor: type[Component]) -> str:
    if issubclass(processor, InputProcessor | OutputProcessor):
        side = "input" if issubclass(processor, InputProcessor) else "output"
        lines = [f"{name}  ({side}, stage {processor.stage.name.lower()})"]
    elif issubclass(processor, Middleware):
        lines = [f"{name}  (middleware)"]
    else:
        raise ConfigError("it is not a processor")
    lines.append(inspect.cleandoc(processor.__doc__ or "").partition("\n")[0])
    for field in msgspec.structs.fields(processor.options_type):
        default = (
            field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        )
        lines.append(
            f"{field.encode_name}: "
            + (
                "required"
                if field.required
                else msgspec.json.encode(default, enc_hook=str).decode()
            )
        )
    return "\n    ".join(filter(None, lines))
