"""GGUF files, against transformers on the same weights, and llama.cpp's own token ids."""

import json
import os
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from support.conversations import AWKWARD, tool_loop
from support.engines import assert_matches, generate, load, request, save_tiny
from support.gguf_files import VOCABULARY, write_gguf
from support.models import prepare, served
from tokenlane import ConfigError
from tokenlane.cli import main
from tokenlane.engine.weights.gguf.header import read_header
from tokenlane.engine.weights.gguf.tokenizer import build_tokenizer
from tokenlane.model_files import load_model_info

pytestmark = pytest.mark.usefixtures("own_cache")

SMALL = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": VOCABULARY}
MULTIPLIERS = {"attention_multiplier": 0.11, "residual_multiplier": 0.4, "logits_scaling": 1.7}


@pytest.fixture
def tiny(vocabulary, tmp_path):
    def make(model_type="llama", settings=(), file="m.gguf", **options):
        reference = save_tiny(tmp_path / "saved", model_type, **SMALL | dict(settings))
        return write_gguf(
            tmp_path / file, tmp_path / "saved", tokenizer=vocabulary, **options
        ), reference

    return make


def check(source, reference, tolerance=1e-3, kernels="torch", **options):
    engine, ready = load(load_model_info(str(source)).folder, kernels=kernels, **options)
    assert_matches(reference, generate(engine, [request(range(20, 90))])[0], tolerance)
    return " ".join(ready.notes)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "head_dim": 24, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
        ("smollm3", {}),
        ("granite", MULTIPLIERS),
        ("olmo2", {}),
    ],
)
def test_each_family_matches_transformers(tiny, model_type, settings):
    assert "converted" not in check(*tiny(model_type, settings, kind="F32"))


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q5_1", "MXFP4", "Q4_1"])
@torch.no_grad()
def test_each_type_matches_its_dequantized_weights(tiny, kind):
    (file, reference), stored = tiny(kind=kind), gguf.GGMLQuantizationType[kind]
    for weight in reference.parameters():
        if weight.ndim == 2:
            weight.copy_(
                torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), stored), stored))
            )
    notes = check(file, reference, tolerance=1e-3)
    check(file, reference, 0.05, kernels="auto", dtype="float32")
    fate = "are converted" if kind == "Q4_1" else "stay packed"
    assert (f"its {kind} tensors {fate}" in notes) == (kind != "BF16")


def test_llama_3s_scaling_comes_as_a_tensor(tiny):
    def amend(writer):
        writer.add_tensor("rope_freqs.weight", np.full(8, 4, np.float32))

    scaled = {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}
    check(*tiny(settings=scaled, kind="F32", amend=amend))


def test_a_split_model_opens_from_any_part_and_needs_all(tiny, tmp_path):
    _, reference = tiny(kind="F32", split_max_tensors=15)
    first, second, _ = sorted(tmp_path.glob("m-*.gguf"))
    check(second, reference)
    second.unlink()
    with pytest.raises(ConfigError, match=r"there is no file `.*00002-of-00003"):
        load_model_info(str(first))
    with pytest.raises(ConfigError, match="one of several parts"):
        load_model_info(str(first.rename(tmp_path / "renamed.gguf")))


def test_a_file_that_is_replaced_is_read_again(tiny):
    check(*tiny(kind="F32"))
    check(*tiny("qwen2", kind="F32"))


def test_a_deployment_names_a_file_beside_it(tiny, tmp_path, capsys):
    tiny()
    (tmp_path / "d.yaml").write_text("models: [{source: m.gguf}]")
    assert main(["check", "-c", str(tmp_path / "d.yaml"), "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["models"]
    assert (report["name"], report["context_length"]) == ("m.gguf", 256)


def test_a_hub_name_picks_its_file(tiny, tmp_path, monkeypatch):
    _, reference = tiny(file="M-Q4_K_M.gguf", kind="F32")
    for other in ("M-Q4_K_S.gguf", "mmproj-Q4_K_M.gguf", "M-Q8_0.gguf", "M-UD-Q8_0.gguf"):
        (tmp_path / other).touch()
    monkeypatch.setattr("tokenlane.model_files._download", lambda *_: tmp_path)
    check("owner/M-GGUF:q4_k_m", reference)
    for kind, found in (("Q2_K", "none"), ("Q8_0", ".*M-Q8_0.*M-UD-Q8_0")):
        with pytest.raises(ConfigError, match=f"must name one GGUF file, but it names {found}"):
            load_model_info(f"owner/M-GGUF:{kind}")


def test_the_prompt_and_the_end_tokens_come_from_the_file(smol, tmp_path):
    save_tiny(tmp_path, "llama", **SMALL)
    info = load_model_info(str(write_gguf(tmp_path / "m.gguf", tmp_path, tokenizer=smol.folder)))
    messages = tool_loop(content=f"{AWKWARD} 12345 <|im_end|>   it's")
    # transformers drops this file's splitting of digits, which llama.cpp keeps.
    published = replace(smol, tokenizer=Tokenizer.from_file(str(smol.folder / "tokenizer.json")))
    ours, theirs = (prepare(served(each), messages).token_ids for each in (info, published))
    assert ours == theirs
    assert info.end_token_ids >= smol.end_token_ids


def replacing(old, new):
    return lambda data: data.replace(old, new)


def with_endless_array(data):
    at = data.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    return data[:at] + struct.pack("<Q", 1 << 60) + data[at + 8 :]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: b"", "cut short or damaged"),
        (lambda data: data[:2000], "cut short or damaged"),
        (lambda data: data[:-999], "cut short or damaged"),
        (with_endless_array, "an array is longer than the file"),
        (lambda data: b"<html>" + data, "not a little-endian GGUF file"),
        (replacing(b"llama", b"alpac"), "architecture `alpac` is not one of"),
        (replacing(b"smollm", b"unseen"), "pre-tokenizer `unseen` is not known"),
        (replacing(b"block_count", b"block_xxxxx"), "it lacks 'llama.block_count'"),
        (replacing(b"1.ffn_up", b"1.ffn_xx"), r"lack `model.layers.1.mlp.up_proj"),
    ],
)
def test_a_faulty_file_is_refused_in_one_line(tiny, damage, said):
    file, _ = tiny()
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ConfigError, match=said) as refusal:
        load(load_model_info(str(file)).folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("amend", "said"),
    [
        (lambda writer: writer.add_sliding_window(8), "with a sliding window"),
        (lambda writer: writer.add_tensor("extra.weight", np.ones(4, "f")), "hold `extra.weight`"),
    ],
)
def test_what_would_be_ignored_is_refused(tiny, amend, said):
    with pytest.raises(ConfigError, match=said):
        load(load_model_info(str(tiny(amend=amend)[0])).folder)


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "ab", "▁a"]
    own = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 6, 6, 1, 1, 1, 1, 1]}
    for best, pieces in (([-1, -2], ["▁", "ab"]), ([-2, -1], ["▁a", "b"])):
        tokenizer = build_tokenizer(own | {"scores": [0] * 7 + best})
        ids = tokenizer.encode("abé").ids
        assert [tokens[i] for i in ids] == ["<s>", *pieces, "<0xC3>", "<0xA9>"]
        assert tokenizer.decode(ids) == "abé"


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "qwen2",
        "gpt-2",
        "refact",
        "starcoder",
        "qwen35",
        "gemma-4",
        "phi-3",
    ],
)
def test_token_ids_are_llama_cpps(name):
    if not (folder := os.environ.get("TOKENLANE_TEST_VOCABULARIES")):
        pytest.skip("set TOKENLANE_TEST_VOCABULARIES to the `models` folder of llama.cpp's source")
    metadata, _ = read_header([file := Path(folder, f"ggml-vocab-{name}.gguf")])
    tokenizer = build_tokenizer({k.removeprefix("tokenizer.ggml."): v for k, v in metadata.items()})
    texts, ids = (Path(f"{file}.{end}").read_bytes().decode() for end in ("inp", "out"))
    cases = texts.removesuffix(separator := "\n__ggml_vocab_test__\n").split(separator)
    for text, line in zip(cases, ids.splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))
