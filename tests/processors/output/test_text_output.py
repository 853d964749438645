"""Detokenizing and stop strings."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from support.models import served, variant
from tokenlane.pipeline.events import Finished, Text, Token
from tokenlane.pipeline.request import Chat, Completion, InputRequest, OutputOptions, Sampling


def run(model, events, prompt=(), chat=False, min_tokens=0, **output):
    payload = Chat(messages=[]) if chat else Completion(prompt="")
    request = InputRequest(
        payload=payload,
        token_ids=list(prompt),
        sampling=Sampling(min_tokens=min_tokens),
        output=OutputOptions(**output),
    )
    chain, results = model.output.open(request), []
    for event in [*events, Finished("length")]:
        results += chain.feed(Token(event) if isinstance(event, int) else event)
        if results and isinstance(results[-1], Finished):
            return results[:-1], results[-1].reason
    raise AssertionError("the chain swallowed the end")


def texts(*arguments, **options):
    return [event.text for event in run(*arguments, **options)[0]]


@pytest.fixture(scope="module")
def model(smol):
    return served(smol)


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_decode_as_the_tokenizer_does_and_none_is_lost(model, skip):
    rng = random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(rng.randint(0, 12))]
        events, _ = run(model, ids, skip_special_tokens=skip)
        assert "".join(e.text for e in events) == model.info.tokenizer.decode(ids, skip)
        assert [token.id for event in events for token in event.tokens] == ids


def test_a_character_that_spans_tokens_arrives_whole(model):
    first, *rest = ids = model.info.tokenizer.encode("𠜎").ids
    assert len(ids) >= 3
    assert texts(model, ids) == ["𠜎"]
    prompt, (word,) = (
        [*model.info.tokenizer.encode("prompt ").ids, first],
        model.info.tokenizer.encode("a").ids,
    )
    assert texts(model, rest, prompt) == ["𠜎"]
    assert texts(model, [word], prompt) == ["a"]


def test_sentencepiece_spaces_and_bytes(smol):
    pieces = ["<unk>", "▁a", "b", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    model = served(variant(smol, tokenizer=tokenizer))
    assert texts(model, [1, 2, 3, 4, 1, 99]) == [" a", "b", "é", " a", ""]
    assert texts(model, [1, 1], chat=True) == ["a", " a"]


def test_no_part_of_a_stop_string_is_sent(model):
    assert run(model, [Text("aEN"), Text("D\nb")], stop=["END\n"]) == ([Text("a")], "stop")
    assert texts(model, [Text("a"), Text("EN")], stop=["END\n"]) == ["a", "EN"]


@pytest.mark.parametrize("keep", [False, True])
def test_stop_strings_match_alike_however_the_text_is_cut(model, keep):
    rng = random.Random(0)
    for _ in range(1000):
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        chunks = ["".join(rng.choices("abc", k=rng.randint(0, 4))) for _ in range(6)]
        expected = whole = "".join(chunks)
        for end in range(len(whole), 0, -1):
            if found := [stop for stop in stops if whole[:end].endswith(stop)]:
                expected = whole[: end if keep else end - max(map(len, found))]
        assert "".join(texts(model, map(Text, chunks), stop=stops, keep_stop=keep)) == expected


def test_stop_strings_wait_for_min_tokens(model):
    ids = model.info.tokenizer.encode("a. b. c").ids
    assert "".join(texts(model, ids, stop=["."], min_tokens=2)) == "a. b"
