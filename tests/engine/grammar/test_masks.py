"""Masks over a real vocabulary whose markers are special tokens."""

import pytest
import torch

from support.conversations import TIDE
from support.engines import load, request
from support.models import THINKING_TEMPLATE, constrained, served, variant
from tokenlane.engine.grammar.compilation.lowering import compile_grammar
from tokenlane.engine.grammar.server.delivery import HeldGrammars
from tokenlane.engine.grammar.server.vocabulary import grammar_vocabulary
from tokenlane.engine.grammar.worker.matching import Grammars, Matcher, mask_words
from tokenlane.engine.local.messages import Grammar
from tokenlane.engine.weights.checkpoint import download_weights

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROL = {*MARKERS, "<|im_start|>", "<|im_end|>"}


@pytest.fixture(scope="module")
def allowed_after(smol):
    model = served(variant(smol, THINKING_TEMPLATE, special=MARKERS))
    grammars, tokenizer = Grammars(grammar_vocabulary(model.info)), model.info.tokenizer

    def allowed(text, **fields):
        (source, *_) = constrained(model, **fields).constraint.grammars
        serialized = compile_grammar(source, grammars.tokenizer).serialize_json().encode()
        matcher, logits = (
            grammars.matcher(Grammar(source, serialized), ()),
            torch.zeros(model.info.vocab_size),
        )
        for token_id in tokenizer.encode(text).ids:
            matcher.mask(logits.zero_())
            assert logits[token_id] == 0
            matcher.accept(token_id)
        matcher.mask(logits.zero_())
        return {
            tokenizer.id_to_token(token_id)
            for token_id in logits.isfinite().nonzero()[:, 0].tolist()
        }

    return allowed


def test_markers_are_tokens_where_they_belong_and_never_inside_strings(allowed_after):
    call = '<think>a</think><tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "'
    assert allowed_after("<think>a", tools=[TIDE]) >= {"</think>", "<tool_call>"}
    assert not allowed_after(call, tools=[TIDE]) & CONTROL
    assert allowed_after(call + 'a"}}\n', tools=[TIDE]) & CONTROL == {"</tool_call>"}


@pytest.mark.parametrize("fields", [{}, {"guided_json": {}}, {"tools": [TIDE]}])
def test_a_spent_budget_closes_the_reasoning(allowed_after, fields):
    assert "Ġfour" in allowed_after("<think>one two", thinking_token_budget=3, **fields)
    allowed = allowed_after("<think>one two three", thinking_token_budget=3, **fields)
    assert "</think>" in allowed
    assert all(token.startswith("<") for token in allowed)
    assert "1" in allowed_after("<think>one two three</think>", max_thinking_tokens=3, **fields)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["Über den Wolken 🌥 muss die Freiheit wohl grenzenlos sein."]}, "Über"),
        ({"guided_regex": r"The harbour master counted \d\d ships and (two|three) boats"}, "The"),
        ({"guided_grammar": 'root ::= ("on and "){60}'}, "on and"),
    ],
)
def test_forced_text_takes_fewer_steps_and_changes_nothing(smol, fields, text):
    model = served(smol)
    asked, grammars = constrained(model, **fields), Grammars(grammar_vocabulary(model.info))
    (source, *_) = asked.constraint.grammars
    grammar = Grammar(source, compile_grammar(source, grammars.tokenizer).serialize_json().encode())
    download_weights(smol.source, smol.folder)
    engine, _ = load(smol.folder, prompt_lookup=False)

    def run():
        engine.add(0, request(asked.token_ids, 24), grammars.matcher(grammar, ()))
        steps = []
        while engine.busy:
            steps += [step.tokens for _, step in engine.step().steps]
        return [token for step in steps for token in step], len(steps)

    tokens, steps = run()
    engine.scheduler._drafter = None
    assert run() == (tokens, len(tokens))
    assert steps < len(tokens)
    assert smol.vocabulary.decode(token.id for token in tokens).startswith(text)


def test_a_grammar_is_sent_once_and_forgotten_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr("tokenlane.engine.grammar.server.delivery._MOST_BYTES", 25)
    forgotten, sent = [], []
    held = HeldGrammars(lambda message: forgotten.append(message.key))
    for key in (b"a", b"b", b"a", b"c", b"a", b"b"):
        with held.sending(Grammar(key, b"x" * 10)) as needed:
            sent.append(bool(needed.serialized))
    assert (sent, forgotten) == ([True, True, False, True, False, True], [b"b", b"c"])


@pytest.fixture(scope="module")
def thinker(smol):
    model = served(variant(smol, THINKING_TEMPLATE, special=MARKERS))
    return model, Grammars(grammar_vocabulary(model.info))


def matcher_after(thinker, text, stop_ids=(), **fields):
    model, grammars = thinker
    source = constrained(model, **fields).constraint.grammars[0]
    matcher = grammars.follow(compile_grammar(source, grammars.tokenizer), stop_ids, ())
    for token_id in model.info.tokenizer.encode(text).ids:
        assert token_id in choices(model, matcher).values()
        matcher.accept(token_id)
    return matcher


def choices(model, matcher):
    matcher.mask(logits := torch.zeros(model.info.vocab_size))
    ids = logits.isfinite().nonzero()[:, 0].tolist()
    return {model.info.tokenizer.id_to_token(token_id): token_id for token_id in ids}


def test_a_marker_that_must_come_is_not_spelled_out(thinker):
    matcher = matcher_after(thinker, "<think>one two", thinking_token_budget=2)
    assert choices(thinker[0], matcher).keys() == {"</think>"}
    rivals = {"guided_choice": ["<tool_call>", "<q>"], "reasoning_effort": "none"}
    assert "<" in choices(thinker[0], matcher_after(thinker, "", **rivals))


@pytest.mark.parametrize("in_a_batch", [False, True])
def test_looking_ahead_does_not_stretch_a_thinking_budget(smol, in_a_batch):
    model = served(variant(smol, THINKING_TEMPLATE))  # Its markers are plain text.
    thinker = model, Grammars(grammar_vocabulary(model.info))
    opened = {"chat_template_kwargs": {"opened": True}}
    matcher = matcher_after(thinker, "one two", thinking_token_budget=2, **opened)
    begun = choices(model, matcher)["<"]
    if in_a_batch:
        masks = torch.zeros(2, mask_words(model.info.vocab_size), dtype=torch.int32)
        Matcher.fill_masks([matcher], [[begun]], masks)
    else:
        assert matcher.forced_tokens(4)
    matcher.accept(begun)
    assert all(token.startswith("/") for token in choices(model, matcher))


def test_stop_tokens_can_leave_a_grammar_no_way_on(thinker):
    fields = {"guided_choice": ["7 seas"], "reasoning_effort": "none"}
    seven = thinker[0].info.tokenizer.token_to_id("7")
    assert not matcher_after(thinker, "", **fields).dead_end()
    assert "stop_token_ids" in matcher_after(thinker, "", [seven], **fields).dead_end()
