"""The translation for llama.cpp: a refusal, or GBNF that allows just what the original does.

xgrammar reads both notations, so it is the judge.
"""

import json
from itertools import permutations, product

from fuzz import patterns
from fuzz.choices import Choices, Fault
from fuzz.grammars import REFUSALS, samples, walker
from fuzz.schemas import draw_schema
from tokenlane.engine.grammar.compilation.gbnf import to_gbnf
from tokenlane.engine.grammar.compilation.lowering import lower_grammar
from tokenlane.pipeline.request import OutputFormat
from tokenlane.processors.constraints.content import constrain_content
from tokenlane.processors.formats.grammar import any_text, dispatch, sequence, text

EBNF = {
    "grammar": ["root ::= «choice»\nx ::= «choice»\ny-1 ::= «choice»\n"],
    "choice": ["«row»", "«row» | «choice»"],
    "row": ["«atom»", "«atom»«count»", "«atom» «row»", "«atom»«count» «row»"],
    "count": ["?", "*", "+", "{2}", "{0,2}", "{1,}", "{2,3}"],
    "atom": [
        *('"a"', '"b"', '"ab"', '""', r'"\""', r'"\\"', r'"\n"', '"é"', '"|"', '"(="', '"]"'),
        *("[ab]", "[^a]", "[a-c]", r"[\]\-]", r"[\^a]", '["]', "[à-ü]", "[|]", r"[^\n\\]"),
        *["x", "y-1", "root", "(«choice»)"] * 2,
    ],
}
TEXTS = [*patterns.TEXTS, *("".join(x) for size in (3, 4) for x in product("abc", repeat=size))]


def _free_text(choices: Choices) -> dict:
    def word() -> str:
        return "".join(choices.several(lambda: choices.pick("abc"), 3))

    barred = choices.several(word, 2, least=0)
    if choices.below(2):
        return sequence(any_text(barred), word())
    triggers = {trigger: text(word()) for trigger in choices.several(word, 2)}
    if any(x in y for x, y in permutations([*triggers, *barred], 2)):
        return any_text(barred)  # What xgrammar does when one holds another is not defined.
    return dispatch(triggers, barred, loop=bool(choices.below(2)))


def check(choices: Choices) -> str:
    kind, draw = choices.pick(
        [
            ("grammar", lambda: choices.expand(EBNF, "grammar", 4 + choices.below(4))),
            ("regex", lambda: choices.expand(patterns.RULES, "pattern", 3 + choices.below(4))),
            ("json", lambda: draw_schema(choices, 1)),
            (None, lambda: _free_text(choices)),
        ]
    )
    choices.subject = grammar = draw()
    try:
        if kind:
            grammar = constrain_content(OutputFormat(kind=kind, value=grammar, param="")).grammar
        original = walker(grammar)
        translation = to_gbnf(lower_grammar(json.dumps(grammar).encode(), 257))
    except REFUSALS:
        return "refused"
    ours = walker({"type": "grammar", "grammar": translation})
    # The others may be ambiguous and so slow to walk, and short texts tell as much.
    walked = samples(original, 2) + samples(ours, 2) if kind == "json" else []
    for sample in TEXTS + walked:
        if (allowed := original.accepts(sample)) != ours.accepts(sample):
            raise Fault(f"the translation {'bars' if allowed else 'allows'} more", sample)
    return "agrees"
