"""Encoding a prompt in remembered pieces gives the ids of encoding it whole."""

import random
from dataclasses import replace

import pytest
from tokenizers import (
    AddedToken,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tokenlane import Completion, InputRequest, MarkedText, Span
from tokenlane.processors.input.tokenize import Tokenize, TokenizeOptions
from tokenlane.processors.tokenization.token_cache import TokenCache

WORDS = [
    "the",
    "tide",
    "turns",
    "Über",
    "e\u0301",
    "🌥",
    "12",
    " ",
    "  ",
    "\n",
    "\n\n",
    ".",
    "_",
    "!",
]
MARKERS = ["<a>", "<b>", "<a>!", "<c>", "<d><c>", "[e]", "]<b", "end", "<f>"]


def trained(kind):
    model, trainer = {
        "unigram": (models.Unigram(), trainers.UnigramTrainer),
        "wordpiece": (models.WordPiece(unk_token="?"), trainers.WordPieceTrainer),
    }.get(kind, (models.BPE(), trainers.BpeTrainer))
    tokenizer = Tokenizer(model)
    normalizer, splitter = {
        "byte-level": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
        "prefix-space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        "llama2": (
            normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
            None,
        ),
        "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        "unigram": (
            normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()]),
            pre_tokenizers.Metaspace(),
        ),
        "wordpiece": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
    }[kind]
    if normalizer:
        tokenizer.normalizer = normalizer
    if splitter:
        tokenizer.pre_tokenizer = splitter
    rng = random.Random(0)
    texts = ["".join(rng.choices([*WORDS, *"".join(MARKERS), "?"], k=30)) for _ in range(50)]
    tokenizer.train_from_iterator(texts, trainer(vocab_size=90, show_progress=False))
    return tokenizer.to_str()


def encode(step, spans, salt=""):
    request = InputRequest(payload=Completion(prompt=""), prompt=MarkedText(tuple(spans)))
    request.cache_salt = salt
    step.process(request)
    return request.token_ids


@pytest.mark.parametrize(
    "kind", ["byte-level", "prefix-space", "llama2", "first", "unigram", "wordpiece"]
)
def test_any_tokenizer_and_any_added_tokens(smol, kind):
    source, rng, pieces = trained(kind), random.Random(kind), 0
    for _ in range(25):
        tokenizer, markers = Tokenizer.from_str(source), rng.sample(MARKERS, 5)
        flags = ("lstrip", "rstrip", "normalized", "single_word")
        tokenizer.add_special_tokens(
            [AddedToken(x, **{flag: rng.random() < 0.2 for flag in flags}) for x in markers]
        )
        info = replace(smol, tokenizer=tokenizer, chat_templates={})
        step, spans = Tokenize(TokenizeOptions(), info), []
        for _ in range(12):
            spans.append(Span("".join(rng.choices(WORDS + markers * 2, k=4)), trusted=True))
            whole = tokenizer.encode("".join(span.text for span in spans)).ids
            assert encode(step, spans) == whole, (markers, spans)
        pieces += len(step._splitter.cut(tuple(spans)))
    assert pieces > 100


def test_a_typed_marker_is_not_confused_with_a_remembered_real_one(smol):
    step, start = Tokenize(TokenizeOptions(), smol), Span("<|im_start|>", trusted=True)
    real = encode(step, [start, Span("a"), Span("<|im_end|>", trusted=True)])
    typed = encode(step, [start, Span("a"), Span("<|im_end|>")])
    assert (real.count(2), typed.count(2)) == (1, 0)
    real.clear()
    assert encode(step, [start, Span("a")]) == [1, smol.tokenizer.token_to_id("a")]


def test_a_raw_prompt_keeps_its_special_tokens_around_untrusted_text(smol):
    tokenizer = Tokenizer.from_str(smol.tokenizer.to_str())
    tokenizer.post_processor = processors.TemplateProcessing(
        "A $0 B", special_tokens=[("A", 1), ("B", 0)]
    )
    step = Tokenize(TokenizeOptions(), replace(smol, tokenizer=tokenizer))
    assert (
        encode(step, [Span("Hello", trusted=True), Span(" there")])
        == tokenizer.encode("Hello there").ids
    )


def test_the_cache_is_bounded_salted_and_keeps_what_is_in_use():
    cache, encoded = TokenCache(100_000), []

    def ask(text, salt=""):
        return cache.encode(
            salt, [(Span(text),)], lambda new: [encoded.append(x) or [7] for x in new]
        )

    for number in range(2000):
        assert ask("kept") == ask(str(number)) == [7]
    assert len(encoded) == 2001
    ask("0"), ask("kept", salt="other"), ask("x" * 60_000), ask("x" * 60_000)
    assert len(encoded) == 2005
    assert len(cache._newer) + len(cache._older) < 250
