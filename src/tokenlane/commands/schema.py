"""The JSON Schema of a deployment file, with the installed plugins and their options."""

from contextlib import suppress
from typing import Any

import msgspec

from tokenlane.chains import DEFAULT
from tokenlane.deployment import Deployment
from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.processor import Component


def deployment_schema() -> dict[str, Any]:
    processors, middleware = map(_options_in, (registry.PROCESSORS, registry.MIDDLEWARE))
    kinds = [Deployment, *processors.values(), *middleware.values()]
    references, definitions = msgspec.json.schema_components(kinds)
    schemas = dict(zip(kinds, references, strict=True))
    variable = {"type": "string", "pattern": r"\$\{"}
    for definition in definitions.values():
        properties = definition.get("properties", {})
        properties |= {key: {"anyOf": [schema, variable]} for key, schema in properties.items()}
    chain = {"type": ["array", "null"], "items": _step(processors, schemas, DEFAULT)}
    definitions["ModelConfig"]["properties"] |= {
        "output": chain,
        "middleware": {"type": "array", "items": _step(middleware, schemas)},
    }
    inputs = definitions["InputChains"]["properties"]
    inputs |= dict.fromkeys(inputs, chain) | {"completion": {"anyOf": [chain, {"const": False}]}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **references[0],
        "$defs": definitions,
    }


def _options_in(group: str) -> dict[str, Any]:
    options = {}
    for name in registry.installed(group):
        with suppress(ConfigError):
            options[name] = registry.find(group, name, Component).options_type
    return options


def _step(options: dict[str, Any], schemas: dict[Any, Any], *words: str) -> dict[str, Any]:
    with_options = {
        "type": "object",
        "properties": {
            name: {"anyOf": [schemas[kind], {"type": "null"}]} for name, kind in options.items()
        },
        "patternProperties": {":": {}},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }
    bare = [
        name
        for name, kind in options.items()
        if not any(field.required for field in msgspec.structs.fields(kind))
    ]
    return {"anyOf": [{"enum": [*bare, *words]}, {"type": "string", "pattern": ":"}, with_options]}
