"""Grammars for llama.cpp allow what the originals do. xgrammar can read both notations."""

import json
import random
import re
from types import SimpleNamespace

import pytest

from support.conversations import RICH, TIDE, tool
from support.models import THINKING_TEMPLATE, constrained, served, variant
from support.walks import Walker
from tokenlane.engine.grammar.compilation.gbnf import to_gbnf
from tokenlane.engine.grammar.compilation.lowering import Refused, lower_grammar
from tokenlane.engine.remote.adapters.lost_ids import IdRecovery
from tokenlane.pipeline import registry
from tokenlane.pipeline.constraint import Constraint
from tokenlane.processors.formats.grammar import any_text, dispatch, regex, sequence, text

FORMATS = [name for name in registry.installed(registry.FORMATS) if "think" not in name]
COMMON = ("hermes", "qwen3_coder", "harmony", "pythonic")
BOUNDED = tool(
    "bounded", a={"type": "string", "maxLength": 3}, b={"type": "string", "pattern": "x"}
)
WIDE = tool("wide", **{f"k{number}": {"type": "boolean"} for number in range(12)})


def walker(grammar):
    encoded = grammar if isinstance(grammar, bytes) else json.dumps(grammar).encode()
    return Walker(SimpleNamespace(constraint=Constraint(grammars=(encoded,), param="")))


def translated(grammar):
    encoded = grammar if isinstance(grammar, bytes) else json.dumps(grammar).encode()
    return to_gbnf(lower_grammar(encoded, 257))


def both(grammar):
    return walker(grammar), walker({"type": "grammar", "grammar": translated(grammar)})


def lark(source):
    return {"type": "grammar", "syntax": "lark", "grammar": source}


@pytest.mark.parametrize(
    "name", [x if x in COMMON else pytest.param(x, marks=pytest.mark.slow) for x in FORMATS]
)
def test_random_calls_of_one_are_allowed_by_the_other(smol, name):
    reasoning = {"format": "harmony" if name == "harmony" else "none"}
    chain = ["detokenize", {"split_reasoning": reasoning}, {"parse_tools": {"format": name}}]
    request = constrained(
        served(smol, output=chain), tools=[TIDE, RICH, BOUNDED, WIDE], tool_choice="required"
    )
    ends = ["\n</parameter>", "</parameter>", "</arg_value>", "</｜DSML｜parameter>", '<|"|>']
    ends = ["<|end|><|start|>assistant"] if name == "harmony" else ends
    original, ours = both(request.constraint.grammars[0])
    for source, judge in ((original, ours), (ours, original)):
        for said in source.walks(random.Random(name), 12, escapes=ends):
            assert "\ufffd" in said or judge.accepts(said), said


@pytest.mark.parametrize(
    ("grammar", "letters"),
    [
        (any_text(["aab", "ba"]), "abc"),
        (sequence(any_text(["ab"], max_chars=3), "c"), "abc"),
        (sequence(any_text(max_chars=2), "c"), "abc"),
        (dispatch({"aab": text("c"), "ca": regex("b+")}, ["bb"], loop=True), "abc"),
        (dispatch({"ab": text("c")}, loop=False), "abc"),
        (regex(r'[\^\]\-"]{2,3}\\?[^\\é-ü]'), '^]-"\\ö'),
        (regex(r"(\x011|😀\t)+"), "\x011😀\t"),
        ({"type": "grammar", "grammar": r"root ::= [\x5e-a]* [^b]"}, "^_ab"),
        (lark('start: list\nlist: list "," item | item\nitem: /[a-b]/i'), "aB,c"),
    ],
)
def test_short_texts_are_judged_alike(grammar, letters):
    (original, ours), chance = both(grammar), random.Random(0)
    texts = {"".join(chance.choices(letters, k=chance.randrange(7))) for _ in range(1500)}
    allowed = set(filter(original.accepts, texts))
    assert allowed and allowed != texts and set(filter(ours.accepts, texts)) == allowed


def test_the_reasoning_gate(smol):
    model, fields = served(variant(smol, THINKING_TEMPLATE)), {"structured_outputs": {"regex": "7"}}
    _, free = both(constrained(model, **fields).constraint.grammars[0])
    assert all(map(free.accepts, ("7", "<think>a </thin b</think>7")))
    assert not any(map(free.accepts, ("8", "<think>7", "<think></think>a</think>7")))
    _, none = both(constrained(model, **fields, thinking_token_budget=0).constraint.grammars[0])
    assert none.accepts("<think></think>7") and not none.accepts("<think>a</think>7")
    with pytest.raises(Refused, match="thinking_token_budget"):
        translated(constrained(model, thinking_token_budget=9).constraint.grammars[0])


def test_no_two_choices_begin_with_the_same_rule(smol):
    """llama.cpp would follow each apart, which takes it seconds a token in nested groups."""
    request = constrained(served(smol), tools=[WIDE], tool_choice="required")
    for rule in translated(request.constraint.grammars[0]).splitlines():
        firsts = re.findall(r"(?:::=|\|) (r\d+\S*)", rule)
        assert len(set(firsts)) == len(firsts), rule


def test_no_count_is_above_what_llama_cpp_takes():
    written = translated(regex("a{2500,2600}b{0,5000}"))
    assert max(map(int, re.findall(r"(\d+)}", written))) < 2000
    ours = walker({"type": "grammar", "grammar": written})
    assert [ours.accepts("a" * n) for n in (2499, 2500, 2600, 2601)] == [False, True, True, False]


@pytest.mark.parametrize(
    "grammar",
    [
        regex("(a*)*b"),
        lark('start: a\na: b "x" | "y"\nb: a "z" | "w"'),
        {"type": "grammar", "grammar": "root ::= Token(5)"},
    ],
)
def test_what_llama_cpp_would_reject_is_refused(grammar):
    with pytest.raises(Refused, match=r"llama\.cpp"):
        translated(grammar)


@pytest.mark.parametrize("rules", ["y ::= y{1,}", "y ::= z\nz ::= y{0,2}"])
def test_a_rule_that_only_repeats_itself_is_refused_before_it_can_crash(rules):
    with pytest.raises(Refused, match="a repeat of itself"):
        translated({"type": "grammar", "grammar": f'root ::= y | "a"\n{rules}'})


def test_lost_ids_spell_the_same_text_with_the_same_count(smol):
    recovery, decode = IdRecovery(smol), smol.vocabulary.decode
    for said in (" 🌊", "帆", "🦩", " 한"):
        *lost, last = smol.tokenizer.encode(said).ids
        found = recovery.recover(len(lost), said, [last])
        assert lost and (len(found), decode([*found, last])) == (len(lost), said)
    (letter,) = smol.tokenizer.encode("b").ids
    assert decode(recovery.recover(2, "\ufffdab", [letter])) == "\ufffda"
    assert decode(recovery.recover(300, "帆" * 101, [2])) == "帆" * 101
    assert decode(cut := recovery.recover(2, "", [])) == "\ufffd" and len(cut) == 2


def test_a_class_of_a_caret_is_not_taken_for_the_negated_class_beside_it():
    _, ours = both({"type": "grammar", "grammar": r'root ::= [\^a] "x" | [^a]'})
    assert [said for said in ("^x", "ax", "bx", "a", "b") if ours.accepts(said)] == [
        "^x",
        "ax",
        "b",
    ]
