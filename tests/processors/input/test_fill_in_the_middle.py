"""`suffix` with no `fim_template`."""

import pytest

from support.models import served, variant
from support.pieces import AS_LLAMA, save_pieces
from tokenlane import RequestError
from tokenlane.apis.openai.completions.request import read_completion
from tokenlane.model_files import load_model_info


def complete(model, **fields):
    _, (request,) = read_completion({"prompt": "a", **fields})
    model.prepare(request)
    return request


@pytest.mark.parametrize(
    ("prompt", "end"),
    [
        ("<|fim_prefix|> a <|fim_suffix|> b <|fim_middle|>", "<|fim_pad|>"),
        ("<|fim_prefix|> a <|fim_suffix|> b <|fim_middle|>", "<|file_separator|>"),
        ("<fim_prefix> a <fim_suffix> b <fim_middle>", "<file_sep>"),
        ("<｜fim▁begin｜> a <｜fim▁hole｜> b <｜fim▁end｜>", "<|EOT|>"),
        ("<|code_prefix|> a <|code_suffix|> b <|code_middle|>", "<|endoftext|>"),
        ("[SUFFIX] b [PREFIX] a", "</s>"),
    ],
)
def test_the_vocabulary_gives_the_format(smol, prompt, end):
    pieces = prompt.split()
    model = served(variant(smol, special=[*pieces[::2], end]))
    as_id = model.info.tokenizer.token_to_id
    request = complete(model, suffix="b")
    assert request.token_ids == list(map(as_id, pieces))
    assert {as_id(end), as_id(pieces[0])} <= set(request.sampling.stop_token_ids)
    assert any("`suffix`" in note and pieces[0] in note for note in model.notes())
    plain = complete(model, suffix="")
    assert (str(plain.prompt), plain.sampling.stop_token_ids) == ("a", [])
    assert complete(model, suffix="b", ignore_eos=True).sampling.stop_token_ids == []


@pytest.mark.parametrize(
    ("symbols", "config"),
    [("user_defined_symbols", None), ("control_symbols", {"legacy": False})],
)
@pytest.mark.parametrize(
    "prompt", ["<s> ▁<PRE> ▁the ▁<SUF> : ▁<MID>", "<s> [SUFFIX] : [PREFIX] ▁the"]
)
def test_sentencepiece_has_a_space_before_the_prefix_alone(tmp_path, symbols, config, prompt):
    markers = [piece for piece in prompt.split()[1:] if len(piece) > 4]
    own = save_pieces(tmp_path, config, **AS_LLAMA, **{symbols: markers})
    request = complete(served(load_model_info(str(tmp_path))), prompt="the", suffix=":")
    pieces = list(map(own.id_to_piece, request.token_ids))
    assert [piece for piece in pieces if piece != "▁"] == prompt.split()
    assert "▁" not in pieces[2:]


def test_with_only_some_of_the_tokens_it_is_refused(smol):
    with pytest.raises(RequestError, match="fim_template"):
        complete(served(variant(smol, special=["<fim_prefix>", "<fim_suffix>"])), suffix="b")
