"""What the grammar of a JSON Schema allows, against jsonschema."""

import json
import random

import jsonschema
import pytest

from support.models import constrained, served
from support.walks import Walker
from tokenlane.pipeline.constraint import Outcome
from tokenlane.pipeline.errors import RequestError

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# Each with values that must stay possible.
ENFORCED = {
    "allOf": (
        {"allOf": [record(a=INTEGER), record(b=STRING), record(a={"minimum": 5})]},
        [{"a": 5, "b": ""}],
    ),
    "beside $ref": (
        {"$ref": "#/$defs/a b", "maximum": 3, "$defs": {"a b": INTEGER | {"minimum": 1}}},
        [2],
    ),
    "required without a property": (
        {"properties": {"a": INTEGER}, "required": ["b"]},
        [{"a": 1, "b": [2]}],
    ),
    "required-only anyOf": (
        {
            "properties": {"a": INTEGER, "b": STRING},
            "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"a": 1}, {"b": ""}, {"a": 1, "b": ""}],
    ),
    "required-only oneOf": (
        {
            "properties": {"a": INTEGER, "b": STRING},
            "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"a": 1}, {"b": ""}],
    ),
    "short strings": (STRING | {"minLength": 2, "maxLength": 4}, ['a\n"\\', "é😀"]),
    "a least length": (STRING | {"minLength": 3}, ["\n\t\n" + "a" * 99]),
    "unanchored pattern": (STRING | {"pattern": "^https?://"}, ["http://a.b"]),
    "quotes in a pattern": (STRING | {"pattern": '^"[a"\\\\]+\\\\\\n$|^x.$'}, ['"a\\\n', "xy"]),
    "optional groups": (STRING | {"pattern": "^a(-b+)?(c+-){0,2}(d+?e)??$"}, ["a", "a-bbc-cc-de"]),
    "pattern with lengths": (
        STRING | {"pattern": "^[a-c]+$", "minLength": 2, "maxLength": 3},
        ["abc"],
    ),
    "enum under a type": (STRING | {"enum": ["a", 1, "toolong"], "maxLength": 3}, ["a"]),
    "multipleOf in a range": (
        INTEGER | {"multipleOf": 5, "minimum": -12, "maximum": 31},
        [-10, 30],
    ),
    "odd bounds": (INTEGER | {"exclusiveMinimum": 1.5, "maximum": 1e30}, [2, 10**9]),
    "draft 4": (
        DRAFT4 | {"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 1},
        [0.5, 1],
    ),
    "a tuple": (DRAFT4 | {"items": [INTEGER, STRING], "additionalItems": False}, [[1, "a"]]),
    "a tree": (
        {
            "type": "object",
            "properties": {"v": INTEGER, "kids": {"type": "array", "items": {"$ref": "#"}}},
        },
        [{"v": 1, "kids": [{"kids": [{}]}]}],
    ),
    "a map": (
        {"type": "object", "additionalProperties": {"type": ["boolean", "null"]}},
        [{"a": None}],
    ),
    "a forbidden property": ({"properties": {"a": False, "b": INTEGER}}, [{"b": 1}]),
    "keys by pattern": (
        {"patternProperties": {"^x[0-9]$": INTEGER}, "additionalProperties": False},
        [{"x1": 1}],
    ),
    "dependencies": (
        {
            "properties": {"a": INTEGER, "b": INTEGER},
            "required": ["a"],
            "dependentRequired": {"a": ["b"]},
        },
        [{"a": 1, "b": 2}],
    ),
    "escapes in a pattern": (STRING | {"pattern": r"^\u00a3\x2D[\w.-]{,3}{a}$"}, ["£-a.-{a}"]),
    "zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"]),
    "listed keys": (
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        [{"b": 1}],
    ),
    "keys by name": (
        {"propertyNames": {"pattern": "^[a-c]$"}, "additionalProperties": INTEGER},
        [{"b": 1}],
    ),
    "no listed properties": ({"type": "object", "properties": {}}, [{"a": 1}]),
    "anything": ({}, [1, {"a": [None]}]),
}


@pytest.fixture(scope="module")
def model(smol):
    return served(smol)


@pytest.mark.parametrize("name", ENFORCED)
def test_the_grammar_alone_enforces(model, name):
    schema, examples = ENFORCED[name]
    walker = Walker(constrained(model, guided_json=schema))
    for example in examples:
        assert walker.accepts(json.dumps(example, ensure_ascii=False)), example
    for text in walker.walks(random.Random(0), 40):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        (INTEGER | {"not": {"const": 3}}, 2, 3),
        (INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, 7),
        ({"type": "array", "contains": INTEGER}, ["a", 1], ["a"]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, 1),
        ({"type": "number", "multipleOf": 0.25}, 0.75, 0.8),
        (STRING | {"pattern": r"^(?=.*\d)\w+\b$"}, "a1", "ab"),
        (STRING | {"pattern": r"^\p{Lu}$"}, "É", "é"),
        (STRING | {"pattern": "^[[:alpha:]]+$"}, "a", "1"),
        ({"type": "number", "minimum": 1e-9, "maximum": 1e-7}, 1e-8, 1.0),
        (STRING | {"maxLength": 100}, "a\n" * 50, "a\n" * 51),
        (STRING | {"pattern": "^(a|a)*(?=b)b?$"}, "ab", "a" * 40),  # takes a backtracker for ever
    ],
)
def test_what_no_grammar_expresses_is_checked_afterwards(model, schema, good, bad):
    request = constrained(model, guided_json=schema)
    assert Walker(request).accepts(json.dumps(good))
    request.check(Outcome(json.dumps(good), [], False))
    with pytest.raises(RequestError) as refusal:
        request.check(Outcome(json.dumps(bad), [], False))
    assert (refusal.value.status, refusal.value.code) == (422, "constraint_not_satisfied")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": "string"}}, r"\$\.properties\.a"),
        ({"type": "text"}, r"\$\.type"),
        (STRING | {"pattern": "(a"}, "pattern '\\(a' is broken"),
        ({"$ref": "http://127.0.0.1:9/schema"}, "none is fetched"),
        ({"allOf": [INTEGER, STRING]}, "no value satisfies"),
        (record(a={"enum": []}), "no value satisfies"),
        (False, "no value satisfies"),
        ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(30)]}, "limit"),
    ],
)
def test_a_broken_schema_is_refused(model, schema, message):
    with pytest.raises(RequestError, match=message) as refusal:
        constrained(model, guided_json=schema)
    assert (refusal.value.status, refusal.value.param) == (400, "guided_json")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$id": 1}, "malformed"),
        ({"type": "integer", "$ref": "#/type"}, "no schema"),
        ({"patternProperties": {"a": {}, "\\x0": {}}}, "broken"),
        (DRAFT4 | {"$ref": "#/$defs/a", "$defs": {"a": {"properties": 5}}}, "malformed"),
    ],
)
def test_what_a_metaschema_lets_through_is_refused_too(model, schema, cause):
    with pytest.raises(RequestError, match=cause):
        constrained(model, guided_json=schema)
    assert constrained(
        model, tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}]
    ).constraint


def test_whitespace_is_bounded_or_off(model):
    tag = {
        "type": "structural_tag",
        "begin": "<",
        "end": ">",
        "schema": record(a={"type": "array"}),
    }
    for response_format, around in (({"type": "json_object"}, "%s"), (tag, "<%s>")):
        bounded = Walker(constrained(model, response_format=response_format))
        assert bounded.accepts(around % '{\n  "a": [1, 2]\n}')
        assert not bounded.accepts(around % ("{" + " " * 17 + '"a": []}'))
        off = {"disable_any_whitespace": True}
        compact = Walker(
            constrained(model, response_format=response_format, structured_outputs=off)
        )
        assert compact.accepts(around % '{"a":[1,2]}')
        assert not compact.accepts(around % '{"a": [1,2]}')


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\A(yes|no)\Z", "no", "AnoZ"),
        (r"(?P<n>\d{,3})(-\w+)?", "12-a", "12a"),
        (r'{"a": \d+}', '{"a": 1}', '"a": 1'),
        (r"[\w-.]+", "a-.", "a,"),
        (r"a.b", "a b", "a\nb"),
        (r"(?s)a.b", "a\nb", "ab"),
    ],
)
def test_regular_expressions_as_people_write_them(model, pattern, good, bad):
    request = constrained(model, regex=pattern)
    assert Walker(request).accepts(good) and not Walker(request).accepts(bad)
    request.check(Outcome(good, [], False))


def test_a_schema_in_a_structural_tag_is_rewritten_and_checked_too(model):
    schema = {"allOf": [record(a=INTEGER), record(b={"type": "array", "uniqueItems": True})]}
    framed = {"type": "sequence", "elements": [{"value": "It is "}, {"json_schema": schema}]}
    request = constrained(model, structural_tag={"format": framed})
    assert Walker(request).accepts('It is {"a": 1, "b": []}') and not Walker(request).accepts(
        "It is {}"
    )
    with pytest.raises(RequestError, match="uniqueItems"):
        request.check(Outcome('It is {"a": 1, "b": [1, 1]}', [], False))


NESTED = {"a, b": [1, {"c": [], "whitespace{0, 16}": {}}], ":": "x : y , z"}
LISTED = {"a, b": {"type": "array", "minItems": 1, "maxItems": 3}, ":": {"type": "string"}}


@pytest.mark.parametrize("schema", [{}, {"type": "object", "properties": LISTED}])
def test_whitespace_is_what_a_printer_would_write(smol, schema):
    walker = Walker(constrained(served(smol), guided_json=schema))
    styles = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]
    for style in styles:
        assert walker.accepts(json.dumps(NESTED, **style)), style
    usual = json.dumps(NESTED)
    paddings = [
        ('": [1', '":  [1'),
        ('": [1', '" : [1'),
        ("1,", "1 ,"),
        ("[1", "[ 1"),
        ("[]", "[\n]"),
    ]
    for tight, padded in [*paddings, ("1, ", "1,\n\n"), ('z"}', 'z"  }'), ('": [1', '":\n[1')]:
        assert not walker.accepts(usual.replace(tight, padded)), padded
