"""The grammar of a reply's tool calls."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.request import TextGrammar
from tokenlane.processors.constraints.budget import READING_SECONDS, SchemaFault, cpu_budget
from tokenlane.processors.constraints.free_text import text_input_schema
from tokenlane.processors.constraints.simplify import simplify
from tokenlane.processors.constraints.validation import Validator
from tokenlane.processors.formats.grammar import Answer, Grammar, one_of
from tokenlane.processors.formats.tool_format import Layout, ToolFormat, Tools

_OBJECT: dict[str, Any] = {"type": "object"}
_OPENING_KEYWORDS = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref")
_NO_PARAMETERS = {"type": "object", "properties": {}}
ANY_OBJECT = {"type": "object", "properties": {}, "additionalProperties": True}


@dataclass(frozen=True)
class CallableTool:
    name: str
    validator: Validator | None  # for a strict tool
    schemas: tuple[Any, ...]  # from the most exact to the loosest; one only, if it is strict


def read_tool(function: dict[str, Any], text_grammar: TextGrammar | None) -> CallableTool:
    name, parameters = function["name"], function.get("parameters")
    parameters = parameters or _NO_PARAMETERS
    # Elsewhere an object that lists no properties is free. Here it means that there are none.
    takes_none = parameters.get("properties") == {} and parameters.keys().isdisjoint(
        _OPENING_KEYWORDS
    )
    shape = _OBJECT | ({"additionalProperties": False} if takes_none else {})
    if text_grammar or function.get("strict"):
        try:
            if text_grammar and text_grammar.syntax == "regex":
                whole = {"pattern": f"^(?:{text_grammar.definition})$"}
                parameters = parameters | {"properties": {"input": {"type": "string", **whole}}}
            with cpu_budget(READING_SECONDS):
                validator = Validator(parameters)
                schema = (
                    text_input_schema(text_grammar)
                    if text_grammar
                    else simplify(validator, shape).schema
                )
        except SchemaFault as fault:
            kind = "custom" if text_grammar else "strict"
            raise RequestError(
                f"Invalid `tools`: the {kind} tool `{name}`: {fault}.", param="tools"
            ) from None
        return CallableTool(name, validator, (schema,))
    exact = plain = ANY_OBJECT
    with suppress(SchemaFault), cpu_budget(READING_SECONDS):
        repaired = Validator(parameters, repair=True)
        exact = plain = simplify(repaired, shape, lenient=True, plain=True).schema
        exact = simplify(repaired, shape, lenient=True).schema
    return CallableTool(name, None, (exact, plain, ANY_OBJECT))


def enforced_layouts(tool_format: ToolFormat) -> list[Layout]:
    """Of the layouts that open alike, the template's comes first."""
    by_opening: dict[str, Layout] = {}
    for layout in tool_format.layouts:
        by_opening.setdefault(layout.first_word, layout)
    return list(by_opening.values())


def constrain_answer(
    tool_format: ToolFormat | None,
    tools: Tools,
    content: Grammar | None,
    *,
    must_call: bool,
    parallel: bool,
    spaced: bool = False,
) -> Answer:
    triggers: dict[str, Grammar] = {}
    bare_triggers: dict[str, Grammar] = {}
    runs: dict[str, Grammar] = {}
    for layout in enforced_layouts(tool_format) if tool_format and tools else ():
        runs[layout.first_word] = layout.grammar(tools, parallel=parallel)
        (bare_triggers if layout.bare else triggers).update(
            layout.triggers(tools, parallel=parallel)
        )
    return Answer(
        content=content,
        calls=one_of(*runs.values()) if runs else None,
        triggers=triggers,
        bare_triggers=bare_triggers,
        must_call=must_call,
        parallel=parallel,
        spaced=spaced,
    )
