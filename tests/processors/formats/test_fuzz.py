"""Seeded fuzzing of the output parsers and the schema rewriter. The slow runs go much further."""

import json
import random
from contextlib import suppress

import pytest

from support.models import constrained, served
from support.paths import DATA
from tokenlane import RequestError
from tokenlane.commands.parse import replay
from tokenlane.pipeline.constraint import Outcome

CORPUS = DATA / "output_cases.jsonl"
CASES = [json.loads(line) for line in CORPUS.read_text().splitlines()]
NOISE = [*"{}[]()<>\"'\\,:=\n -.0e", "\\u", "\\ud83d", "1e999", "null", "é", "[" * 1500, "9" * 5000]
ROUNDS = [300, pytest.param(30_000, marks=pytest.mark.slow)]

TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
NUMBERS = [0, 1, 2, -1, 7, 0.5, 1e-9, 1e308, -1e308, 2**63, 10**30]
VALUES = [*NUMBERS, None, True, "", "a", 'é"\n', [], [1, 1], {}, {"a": [None]}]
PATTERNS = [
    "^a+$",
    "(",
    "[^\\s]",
    "a{2,1}",
    "(?<=a)b",
    "\\p{L}",
    "(a|)*",
    "",
    "\\1",
    "[a-\\d]",
    "\\x0",
]
REFERENCES = [
    "#",
    "#/$defs/a",
    "#/$defs/b",
    "#/properties/a",
    "#/anyOf/0",
    "#/type",
    "#x",
    "/x",
    "#/%",
]


@pytest.mark.parametrize("rounds", ROUNDS)
def test_mutated_output_never_crashes_a_parser_and_cuts_never_matter(rounds):
    for seed in range(rounds):
        rng = random.Random(seed)
        case = rng.choice(CASES)
        text = case["output"]
        for _ in range(rng.randint(1, 4)):
            start = rng.randint(0, len(text))
            donor = rng.choice([text, rng.choice(CASES)["output"]])
            graft = rng.choice([rng.choice(NOISE), donor[rng.randint(0, len(donor)) :][:40], ""])
            text = text[:start] + graft + text[start + rng.choice([0, 1, 9]) :]
        cut = rng.randint(0, len(text))
        fields = {name: value for name, value in case.items() if value is not None}
        whole = replay(fields | {"output": text})
        assert replay(fields | {"output": [text[:cut], text[cut:]]}) == whole, seed


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if depth else rng.choice([{}, True, False])

    def several(make):
        return [make() for _ in range(rng.randint(1, 3))]

    makers = [
        (["type"] * 3, lambda: rng.choice([*TYPES, rng.sample(TYPES, 2)])),
        (
            ["properties", "$defs", "dependentSchemas"],
            lambda: dict(zip("abc", several(inner), strict=False)),
        ),
        (["patternProperties"], lambda: {rng.choice(PATTERNS): inner()}),
        (["anyOf", "oneOf", "allOf", "prefixItems"], lambda: several(inner)),
        (
            ["items", "not", "if", "then", "contains", "additionalProperties", "propertyNames"],
            inner,
        ),
        (
            ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
            lambda: rng.choice(NUMBERS),
        ),
        (
            [
                f"{end}{what}"
                for end in ("min", "max")
                for what in ("Length", "Items", "Properties")
            ],
            lambda: rng.choice([0, 1, 3, 10**9, 10**30]),
        ),
        (["required"], lambda: rng.sample("abz", 2)),
        (["enum"], lambda: several(lambda: rng.choice(VALUES))),
        (["const", "uniqueItems", "nullable", "$id", "$schema"], lambda: rng.choice(VALUES)),
        (["pattern"], lambda: rng.choice(PATTERNS)),
        (["format"], lambda: rng.choice(["date", "email", "uuid", "x"])),
        (["$ref"], lambda: rng.choice(REFERENCES)),
    ]
    return {rng.choice(names): make() for names, make in rng.sample(makers, rng.randint(1, 4))}


@pytest.mark.parametrize("rounds", [100, pytest.param(5000, marks=pytest.mark.slow)])
def test_any_schema_is_rewritten_or_refused(smol, rounds):
    model, accepted = served(smol), 0
    for seed in range(rounds):
        rng = random.Random(seed)
        schema = random_schema(rng, 2)
        loose = {"type": "function", "function": {"name": "f", "parameters": schema}}
        for fields in ({"guided_json": schema}, {"tools": [loose]}):
            with suppress(RequestError):  # Anything else is a crash.
                request = constrained(model, **fields)
                accepted += 1
                if request.check:
                    request.check(Outcome(json.dumps(rng.choice(VALUES)), [], False))
    assert accepted > rounds / 2
