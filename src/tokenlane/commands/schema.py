"""The JSON Schema of a deployment file, with the installed processors and their options."""

from contextlib import suppress
from typing import Any

import msgspec

from tokenlane.deployment import Deployment
from tokenlane.pipeline import registry
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.processor import Component


def deployment_schema() -> dict[str, Any]:
    options = {}
    for name in registry.installed(registry.PROCESSORS):
        with suppress(ConfigError):
            options[name] = registry.find(registry.PROCESSORS, name, Component).options_type
    (root, *each), definitions = msgspec.json.schema_components([Deployment, *options.values()])
    with_options = {
        "type": "object",
        "properties": {
            name: {"anyOf": [schema, {"type": "null"}]}
            for name, schema in zip(options, each, strict=True)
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
    step = {"anyOf": [{"enum": bare}, {"type": "string", "pattern": ":"}, with_options]}
    chain = {"type": ["array", "null"], "items": step}
    variable = {"type": "string", "pattern": r"\$\{"}
    for definition in definitions.values():
        properties = definition.get("properties", {})
        properties |= {key: {"anyOf": [schema, variable]} for key, schema in properties.items()}
    definitions["ModelConfig"]["properties"]["output"] = chain
    definitions["InputChains"]["properties"] = dict.fromkeys(
        definitions["InputChains"]["properties"], chain
    )
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}
