"""Schema simplification: a refusal, or a grammar and a check that agree with `jsonschema`."""

import json

from jsonschema import Draft202012Validator

from fuzz.choices import Choices, Fault
from fuzz.grammars import REFUSALS, samples, walker
from tokenlane.pipeline.request import OutputFormat
from tokenlane.processors.constraints.content import constrain_content
from tokenlane.processors.constraints.simplify import simplify
from tokenlane.processors.constraints.validation import Validator

TYPES = ["integer", "string", "object", "array", "number", "boolean", "null"]
NUMBERS = [0, 1, 2, -1, 7, 10, 0.5, -2.5, 100, 2**63, 1e30]
SCALARS = [0, 1, 2, -1, 7, 12, 0.5, -2.5, None, True, False, "", "a", "ab", 'é"\n']
VALUES = [*SCALARS, [], [1], [1, 1], ["a", 0], {}, {"a": 1}, {"a": "a", "b": None}, {"b": []}]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
APPLIED = ["items", "additionalProperties", "not", "if", "then", "contains", "propertyNames"]


def draw_schema(choices: Choices, depth: int) -> dict:
    def inner() -> dict | bool:
        if depth and choices.below(8):
            return draw_schema(choices, depth - 1)
        return choices.pick([*({"type": name} for name in TYPES), {}, True, False])

    makers = [
        *[(["type"], lambda: choices.pick(TYPES))] * 3,
        (["type"], lambda: sorted({choices.pick(TYPES), choices.pick(TYPES)})),
        (["properties"], lambda: dict(zip("abc", choices.several(inner, 3), strict=False))),
        (["patternProperties"], lambda: {choices.pick(["^a", "b$"]): inner()}),
        (["required"], lambda: choices.pick([["a"], ["b"], ["a", "b"], ["z"]])),
        (["anyOf", "oneOf", "allOf", "prefixItems"], lambda: choices.several(inner, 3)),
        (APPLIED, inner),
        (BOUNDS, lambda: choices.pick(NUMBERS)),
        (["multipleOf"], lambda: choices.pick([1, 2, 7, 0.5])),
        (COUNTS, lambda: choices.below(4)),
        (["enum"], lambda: choices.several(lambda: choices.pick(VALUES), 4)),
        (["const"], lambda: choices.pick(VALUES)),
        (["uniqueItems"], lambda: True),
        (["pattern"], lambda: choices.pick(["^a+$", "b", "^[a-c]*$", "^.$", "^(?!a)"])),
        (["$ref"], lambda: choices.pick(["#/$defs/a", "#"])),
    ]
    picked = choices.several(lambda: choices.pick(makers), 4)
    return {choices.pick(names): make() for names, make in picked}


def _loops(schema: dict | bool, root: dict, depth: int = 0) -> bool:
    """Whether some part of it applies itself to the same value again."""
    if not isinstance(schema, dict) or depth > 12:
        return depth > 12
    same = [x for key in ("anyOf", "oneOf", "allOf") for x in schema.get(key, ())]
    same += [schema[key] for key in ("not", "if", "then") if key in schema]
    if "$ref" in schema:
        same.append(root if schema["$ref"] == "#" else root["$defs"]["a"])
    same += schema.get("$defs", {}).values() if not depth else []
    return any(_loops(each, root, depth + 1) for each in same)


def check(choices: Choices) -> str:
    schema = draw_schema(choices, choices.below(3))
    # With no `type`, the grammar takes the types that the other keywords are about.
    schema.setdefault("type", choices.pick(TYPES))
    if "#/$defs/a" in json.dumps(schema):
        schema["$defs"] = {"a": draw_schema(choices, 1)}
    choices.subject = schema
    if _loops(schema, schema):
        return "`jsonschema` would not end"
    try:
        content = constrain_content(OutputFormat(kind="json", value=schema, param=""))
        simplified, grammar = simplify(Validator(schema)), walker(content.grammar)
    except REFUSALS as refusal:
        content, reason = None, str(refusal)
    oracle = Draft202012Validator(schema)
    try:
        valid = [value for value in SCALARS if oracle.is_valid(value)]
        if content is None:
            if valid and ("no value satisfies it" in reason or "allows nothing" in reason):
                raise Fault("a schema with a value is said to have none", valid[0], reason)
            return "refused"
        # For objects the grammar is narrower by design, so only scalars must all be allowed.
        for value in valid:
            if not grammar.accepts(json.dumps(value, ensure_ascii=False)):
                raise Fault("a valid value is barred", value)
        listed = [text for text in map(json.dumps, VALUES) if grammar.accepts(text)]
        for text in listed + samples(grammar, 3):
            fits = oracle.is_valid(json.loads(text))
            if not fits and not simplified.gaps:
                raise Fault("an exact grammar allows an invalid value", text)
            if fits != (content.fault_in(text, False) is None):
                raise Fault("the final check disagrees", text, content.fault_in(text, False))
    except (RecursionError, OverflowError):
        return "`jsonschema` fails"
    return "agrees"
