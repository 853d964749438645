"""Models with a `tokenizer.model` and no `tokenizer.json`."""

import random

import pytest

from support.conversations import user
from support.models import prepare, served
from support.pieces import AS_LLAMA, WORDS, save_pieces
from tokenlane import ConfigError
from tokenlane.model_files import load_model_info

AWKWARD = [" ", " ", " ", "  ", "\n", "\t", "😀", "帆", "Ａ", "ﬁ", "<sep>", "th", "oo"]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True},
        AS_LLAMA,
        AS_LLAMA | {"add_dummy_prefix": False},
        AS_LLAMA | {"user_defined_symbols": ["<sep>", "\n"]},
    ],
)
@pytest.mark.parametrize("config", [None, {"tokenizer_class": "LlamaTokenizer", "legacy": False}])
def test_the_ids_are_those_of_the_library(tmp_path, kind, options, config):
    own = save_pieces(tmp_path, config, **options | {"model_type": kind})
    info, chance = load_model_info(str(tmp_path)), random.Random(0)
    for size in range(200):
        text = "".join(chance.choices(WORDS + AWKWARD * 2, k=size % 20))
        ids = own.encode(text)
        assert info.tokenizer.encode(text).ids == [own.bos_id(), *ids], text
        if options.get("remove_extra_whitespaces") is False:
            assert info.vocabulary.decode(ids) == text
    assert info.end_token_ids == {own.eos_id()}


@pytest.mark.parametrize(("legacy", "space"), [(True, " "), (False, "")])
def test_the_configuration_adds_tokens_and_a_template(tmp_path, legacy, space):
    size = save_pieces(tmp_path, **AS_LLAMA).vocab_size()
    config = {
        "legacy": legacy,
        "add_bos_token": False,
        "eos_token": {"content": "<|end|>"},
        "added_tokens_decoder": {size: {"content": "<|end|>", "special": True}},
        "chat_template": "{{ bos_token + messages[-1].content + eos_token }}",
    }
    own = save_pieces(tmp_path, config, spare=1, **AS_LLAMA)
    info = load_model_info(str(tmp_path))
    assert size in info.end_token_ids
    assert info.tokenizer.encode("the tide").ids == own.encode("the tide")
    first, *inner, last = prepare(served(info), [user("the <|end|></s>")]).token_ids
    assert (first, last) == (own.bos_id(), size)
    assert info.vocabulary.special_ids.isdisjoint(inner)
    assert "".join(info.vocabulary.pieces(inner)) == f"{space}the <|end|></s>"


def test_a_broken_file_is_one_line(tmp_path):
    save_pieces(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\xff not a model")
    with pytest.raises(ConfigError):
        load_model_info(str(tmp_path))
