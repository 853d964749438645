"""The shapes in which templates take a reply's schema."""

from typing import Any, Literal

from tokenlane.processors.formats.arguments import dump

VARIABLE = "response_format"
ANY_OBJECT = {"type": "object"}

# In the order of probing: a template that prints its variable as it is would pass for all three.
FormatShape = Literal["text", "wrapped_text", "openai"]


def spell_format(shape: FormatShape, schema: dict[str, Any]) -> Any:
    if shape == "text":
        return dump(schema)
    if schema == ANY_OBJECT:
        return {"type": "json_object"}
    wrapper = {"name": schema.get("title", "response"), "schema": schema}
    return {"type": "json_schema", "json_schema": wrapper if shape == "openai" else dump(schema)}
