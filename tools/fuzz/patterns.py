"""Patterns, of a whole reply and in a schema: a refusal, or a grammar that agrees with `re`."""

import json
import re
import warnings
from itertools import product

import regex

from fuzz.choices import Choices, Fault
from fuzz.grammars import REFUSALS, samples, walker
from tokenlane.pipeline.request import OutputFormat
from tokenlane.processors.constraints.content import constrain_content
from tokenlane.processors.constraints.simplify import simplify
from tokenlane.processors.constraints.validation import Validator

RULES = {
    "pattern": ["«branch»", "^«branch»$", "^«branch»", "«branch»$", "«branch»|«pattern»"],
    "branch": ["«atom»", "«atom»«count»", "«atom»«branch»", "«atom»«count»«branch»"],
    "count": ["?", "*", "+", "{2}", "{0,2}", "{1,}", "{,1}", "{0}", "*?", "??", "{1,2}?"],
    "atom": [
        *'ab1-" é./}]',
        *(r"\d", r"\w", r"\s", r"\D", r"\W", r"\S", r"\.", r"\\", r"\n", r"\-", r"\$", r"\^"),
        *(r"\x61", r"\u00e9", r"\(", r"\?", r"\*", r"\|", r"\[", r"\{"),
        *["[«members»]", "[^«members»]", "(«branch»)", "(?:«branch»|«branch»)"] * 3,
        *("(«branch»|)", "(?P<x>«branch»)"),
    ],
    "members": ["«member»", "«member»«members»"],
    "member": [
        *'ab1-"é.^$(|*',
        "a-c",
        " -~",
        "à-ü",
        r"\d",
        r"\w",
        r"\s",
        r"\S",
        r"\\",
        r"\]",
        r"\n",
    ],
}
TEXTS = ["".join(each) for size in range(3) for each in product('ab1-" é\\\n.^', repeat=size)]


def check(choices: Choices) -> str:
    in_schema = choices.below(2)
    pattern = choices.expand(RULES, "pattern", 3 + choices.below(5))
    value = {"type": "string", "pattern": pattern} if in_schema else pattern
    choices.subject = value
    try:
        content = constrain_content(
            OutputFormat(kind="json" if in_schema else "regex", value=value, param="")
        )
        grammar = walker(content.grammar)
    except REFUSALS:
        return "refused"
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except re.error:
        return "`re` fails"
    # Engines differ on whether \w reaches past ASCII, and on a newline before `$`.
    strict = re.sub(r"(?<!\\)\$(?=\||$)", r"\\Z", pattern)
    readings = [regex.compile(x, f) for x in (pattern, strict) for f in (regex.A, regex.U)]

    def matches(text: str) -> list[bool]:
        found = (x.search if in_schema else x.fullmatch for x in readings)
        return [bool(find(text, timeout=1)) for find in found]

    exact = not (in_schema and simplify(Validator(value)).gaps)
    try:
        for text in TEXTS:
            allowed = grammar.accepts(json.dumps(text, ensure_ascii=False) if in_schema else text)
            if not allowed and all(matches(text)):
                raise Fault("a match is barred", text)
            if allowed and exact and not any(matches(text)):
                raise Fault("what does not match is allowed", text)
        for text in samples(grammar, 2):
            if exact and not any(matches(json.loads(text) if in_schema else text)):
                raise Fault("what does not match is allowed", text)
    except TimeoutError:
        return "`re` is too slow"
    return "agrees"
