"""Schemas and patterns that are large, costly or full of odd numbers: they work or are refused."""

import json
import random

import jsonschema
import pytest

from support.models import THINKING_TEMPLATE, constrained, served, variant
from support.walks import Walker
from tokenlane.pipeline.constraint import Outcome
from tokenlane.pipeline.errors import RequestError
from tokenlane.processors.constraints import size
from tokenlane.processors.input import constrain

HUGE = 10**400
STRING = {"type": "string"}
NESTED_COUNTS = "((a{1000}){1000}){1000}"
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": %s}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(smol):
    return served(variant(smol, THINKING_TEMPLATE))


def tools(strict=False, **properties):
    parameters = {"type": "object", "properties": properties}
    return [
        {"type": "function", "function": {"name": "f", "strict": strict, "parameters": parameters}}
    ]


def passes(request, text):
    try:
        request.check(Outcome(text, [], False))
    except RequestError as error:
        assert error.status == 422
        return False
    return True


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": 3, "maximum": HUGE}, 10**12, 2),
        ({"type": "number", "exclusiveMinimum": -HUGE, "maximum": 0.5}, -7.25, 1),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, 1.5, HUGE),
        ({"type": "integer", "minimum": HUGE}, HUGE, 2**53),
        ({"type": "number", "exclusiveMaximum": -HUGE}, -HUGE - 1, -HUGE),
        ({"type": "integer", "minimum": 10**20 + 1, "multipleOf": 5}, 10**20 + 5, 10**20),
        ({"type": "integer", "multipleOf": HUGE}, HUGE, 1),
        ({"type": "integer", "multipleOf": 5e-324}, 7, 0.5),
        ({"enum": [2**63 + 1, [-HUGE], "1" * 30]}, [-HUGE], 2**63),
        (STRING | {"maxLength": HUGE}, "abc", 1),
        ({"type": "array", "minItems": 1.0, "maxItems": 1e300}, [1], []),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_numbers_are_honoured(model, schema, good, bad):
    request = constrained(model, guided_json=schema)
    walker, good, bad = Walker(request), json.dumps(good), json.dumps(bad)
    assert walker.accepts(good) and passes(request, good)
    assert not walker.accepts(bad) and not passes(request, bad)
    for strict in (False, True):
        walker = Walker(constrained(model, tools=tools(strict, a=schema)))
        assert walker.accepts(CALL % good) and not walker.accepts(CALL % bad)


def nested(depth, schema):
    for _ in range(depth):
        schema = {"items": schema}
    return schema


REFUSED = {
    "`minLength` is over the limit": STRING | {"minLength": HUGE},
    "`minItems` is over the limit": {"minItems": 1e300},
    "more than 4000 digits": {"allOf": [{"multipleOf": HUGE + n} for n in range(20)]},
    r"at \$\.properties\.z\.type": {
        "properties": {f"p{n}": STRING for n in range(500)} | {"z": {"type": "text"}}
    },
    r"at \$\.required": {"required": [{"a": n} for n in range(500)]},
    r"at \$\.items\.items": nested(240, {"type": 1}),
    "counts written out": STRING | {"pattern": NESTED_COUNTS},
    "`\\$schema` is not a URI": {"$schema": "http://["},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause_and_spares_a_loose_tool(model, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        constrained(model, guided_json=REFUSED[cause])
    assert (refusal.value.status, refusal.value.param) == (400, "guided_json")
    assert constrained(model, tools=tools(a=REFUSED[cause])).constraint.grammars[0]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (NESTED_COUNTS, "counts written out"),
        ("(" * 30 + "a" + ")+" * 30, "counts written out"),
        ("(?x)((a{1 000}){1 000}){1#\n000}", "counts written out"),
        (f"(?#[){NESTED_COUNTS}(?#])", "counts written out"),
        ("a" * 100_001, "limit of 100000 characters"),
        ("(a)" * 2001, "limit of 2000 groups"),
        ("[" * 30_000, "unbalanced"),
        ("(" * 1500 + "a" + ")" * 1500, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_pattern_that_is_costly_to_compile_is_refused(model, pattern, cause):
    tag = {"type": "structural_tag", "format": {"type": "regex", "pattern": pattern}}
    for fields in ({"guided_regex": pattern}, {"response_format": tag}):
        with pytest.raises(RequestError, match=cause):
            constrained(model, **fields)


def test_a_long_literal_keeps_its_meaning(model):
    request = constrained(model, guided_regex="a" * 5000 + r"\x62{2}[(]" * 100)
    assert passes(request, "a" * 5000 + "bb(" * 100)
    assert not passes(request, "a" * 4999 + "bb(" * 100)


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_a_long_list_of_constants_works(model, keyword):
    request = constrained(model, guided_json={keyword: [{"const": n} for n in range(1500)]})
    assert passes(request, "1499")


def test_a_loose_tool_keeps_what_is_sound_among_many_faults(model):
    broken = {f"p{n}": {"type": "text", "required": True} for n in range(60)}
    walker = Walker(
        constrained(model, tools=tools(a={"type": "integer"}, b={"properties": broken}))
    )
    assert walker.accepts(CALL % "1") and not walker.accepts(CALL % "true")


def test_running_out_of_time_is_a_refusal_that_is_remembered(model, monkeypatch):
    schema = {"title": "of this test alone"}
    monkeypatch.setattr(constrain, "READING_SECONDS", 0)
    for _ in range(2):
        with pytest.raises(RequestError, match="within the time limit"):
            constrained(model, guided_json=schema)
        monkeypatch.undo()


def test_what_references_blow_up_is_never_written_out(model, monkeypatch):
    monkeypatch.setattr(size, "_MOST_BYTES", 1 << 20)
    schema = {
        "properties": {f"p{n}": {"$ref": "#/$defs/a"} for n in range(200)},
        "$defs": {"a": {"const": "x" * 10_000}},
    }
    with pytest.raises(RequestError, match="its grammar is over the limit"):
        constrained(model, guided_json=schema)


EVALUATING = {
    "$defs": {"a": {"properties": {"a": {}}}},
    "$ref": "#/$defs/a",
    "anyOf": [{"properties": {"b": {"const": 1}}}, {"patternProperties": {"^c": {}}}],
    "if": {"required": ["a"]},
    "then": {"properties": {"d": {}}},
    "else": {"properties": {"e": {}}},
    "dependentSchemas": {"d": {"properties": {"f": {}}}},
    "unevaluatedProperties": {"type": "null"},
}


def test_our_own_keywords_agree_with_the_library(model):
    rng, request = random.Random(0), constrained(model, guided_json=EVALUATING)
    library = jsonschema.Draft202012Validator(EVALUATING)
    for _ in range(100):
        value = {key: rng.choice([1, 2, None]) for key in rng.sample("abcdefg", rng.randrange(4))}
        assert passes(request, json.dumps(value)) == library.is_valid(value), value
    unique = constrained(model, guided_json={"uniqueItems": True})
    assert passes(unique, '[1, true, "1", [1], [true], {"a": 0}, {"a": false}]')
    assert not passes(unique, '[{"a": [1], "b": 2}, {"b": 2, "a": [1.0]}]')


def test_multiples_are_decimal(model):
    request = constrained(model, guided_json={"type": "number", "multipleOf": 0.01})
    assert passes(request, "19.99") and not passes(request, "19.999")


def test_an_inner_draft_does_not_bring_back_the_librarys_patterns(model):
    inner = {"$schema": "https://json-schema.org/draft/2020-12/schema", "pattern": r"^\p{Lu}$"}
    request = constrained(model, guided_json={"items": inner})  # `re` cannot read that.
    assert passes(request, '["É"]') and not passes(request, '["é"]')
