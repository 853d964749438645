"""Files from llama.cpp's own converter, against transformers on the models that they came from."""

import json
import shutil
import subprocess
import sys
from copy import deepcopy

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.adapters import save_adapter
from support.engines import assert_matches, generate, load, load_reference, request, save_tiny
from support.families import FAMILIES
from support.gguf_files import VOCABULARY
from support.paths import ROOT
from tokenlane.model_files import load_model_info

pytestmark = pytest.mark.usefixtures("own_cache")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": VOCABULARY}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
MORE = {
    "gemma4-small": {"vocab_size_per_layer_input": VOCABULARY},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "qwen3-moe": {"mlp_only_layers": []},
    "gemma3": {"layer_types": None, "num_hidden_layers": 7},  # No file says which have a window.
    "mixtral": {"sliding_window": None},
}
# transformers now writes other names than those in publishers' configs, which the converter reads.
PUBLISHED = {"linear_attention": "mamba", "full_attention": "attention"}


@pytest.fixture(scope="module")
def converted(llama_source, vocabulary, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name, (model_type, settings) in FAMILIES.items():
        config = save_tiny(root / name, model_type, **settings | SIZES | MORE.get(name, {})).config
        shutil.copy(vocabulary / "tokenizer.json", root / name)
        written = json.loads((file := root / name / "config.json").read_text())
        if model_type == "granitemoehybrid":
            written["layer_types"] = [PUBLISHED.get(x, x) for x in config.layer_types]
        if model_type == "gemma4_unified_text":
            written["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
        file.write_text(json.dumps(written))
    pack_in_mxfp4(root / "gpt-oss", root / "mxfp4")
    command = [sys.executable, ROOT / "tests/support/convert.py", llama_source, vocabulary]
    subprocess.run([*command, *root.iterdir()], check=True)
    return root


def pack_in_mxfp4(plain, folder):
    """As gpt-oss is published. `plain` gets the values that transformers unpacks from it."""
    shutil.copytree(plain, folder)
    weights = load_file(plain / "model.safetensors")
    packed = {name: x.clone() for name, x in weights.items()}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    save_file({name: x.clone() for name, x in weights.items()}, plain / "new", {"format": "pt"})
    (plain / "new").rename(plain / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    declared = {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config | declared))


def run(source, adapter=None, **options):
    folder = load_model_info(str(source)).folder
    engine, ready = load(folder, adapters={"a": adapter} if adapter else {}, **options)
    assert not ready.fallbacks
    return generate(engine, [request(range(20, 90), adapter="a" if adapter else "")])[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(converted, name):
    result = run(converted / name / "f32.gguf", kernels="torch")
    assert_matches(load_reference(converted / name), result, 1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_tensors_are_rearranged_like_plain_ones(converted, name, tmp_path):
    """Against the same file with its tensors dequantized by the `gguf` package."""
    packed = gguf.GGUFReader(file := converted / name / "q8_0.gguf")
    plain = gguf.GGUFReader(shutil.copy(file.with_name("f32.gguf"), tmp_path / "m.gguf"), "r+")
    for source, target in zip(packed.tensors, plain.tensors, strict=True):
        target.data[...] = gguf.dequantize(source.data, source.tensor_type)
    expected = run(tmp_path / "m.gguf", kernels="torch").tokens[0].logprobs.top
    for options, tolerance in (({"kernels": "torch"}, 1e-3), ({"dtype": "float32"}, 0.05)):
        found = run(file, **options).tokens[0].logprobs.top
        assert dict(found) == pytest.approx(dict(expected), abs=tolerance)


@pytest.mark.parametrize("file", ["", "f32.gguf"])
def test_gpt_oss_in_mxfp4(converted, file):
    reference, source = load_reference(converted / "gpt-oss"), converted / "mxfp4" / file
    assert_matches(reference, run(source, kernels="torch"), 1e-3)
    assert_matches(reference, run(source, dtype="float32"))


@pytest.mark.parametrize("name", ["qwen3.5", "granite4", "nemotron-h", "phi3"])
def test_an_adapter_fits_the_converted_base(converted, name, tmp_path):
    targets = [
        "q_proj",
        "qkv_proj",
        "in_proj",
        "in_proj_qkv",
        "in_proj_a",
        "input_linear",
        "o_proj",
    ]
    targets += ["out_proj"] * (name == "qwen3.5")
    merged = save_adapter(
        tmp_path, deepcopy(load_reference(converted / name)), target_modules=targets
    )
    assert_matches(merged, run(converted / name / "f32.gguf", tmp_path, kernels="torch"), 1e-3)
