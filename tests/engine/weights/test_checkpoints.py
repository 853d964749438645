"""Weights are honoured, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM

from support.engines import TINY, assert_matches, generate, load, random_model, request, save_tiny
from tokenlane import ConfigError
from tokenlane.engine.local.messages import Load, LocalOptions
from tokenlane.engine.pooling.engine import load_pooling_engine
from tokenlane.model_files import load_model_info

# The first runs on the fast path, and the second on transformers.
BOTH_RUNNERS = pytest.mark.parametrize("model_type", ["llama", "phi3"])
DOWN = "model.layers.1.mlp.down_proj"


def rewrite(folder, changes, name="model.safetensors"):
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: value.clone() for key, value in (tensors | changes(tensors)).items()}
    (folder / "model.safetensors").unlink()
    if name.endswith(".bin"):
        torch.save(tensors, folder / name)
    else:
        save_file(tensors, folder / name, {"format": "pt"})


def amend_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@BOTH_RUNNERS
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_an_unknown_dtype_is_named(tmp_path, model_type, dtype, file):
    save_tiny(tmp_path, model_type)
    rewrite(tmp_path, lambda x: {f"{DOWN}.weight": x[f"{DOWN}.weight"].to(dtype)}, file)
    with pytest.raises(ConfigError, match=rf"`{DOWN}.weight` has the dtype (F8_|I8|float8|int8)"):
        load(tmp_path)


@BOTH_RUNNERS
@pytest.mark.parametrize(
    "name",
    [
        f"{DOWN}.weight_scale",
        f"{DOWN}.lora_A.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.4.mlp.down_proj.weight",
        "lm_head.input_scale",
    ],
)
def test_a_left_over_tensor_is_named(tmp_path, model_type, name):
    save_tiny(tmp_path, model_type)
    rewrite(tmp_path, lambda _: {name: torch.ones(1)})
    with pytest.raises(ConfigError, match=f"its weights hold `{name}`, which `{model_type}` has"):
        load(tmp_path)


@BOTH_RUNNERS
def test_known_left_overs_do_no_harm(tmp_path, model_type):
    reference = save_tiny(tmp_path, model_type, tie_word_embeddings=True)
    amend_config(tmp_path, num_nextn_predict_layers=1)
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6),
        "model.layers.0.self_attn.k_proj.k_scale": torch.ones(1),
        "model.layers.4.eh_proj.weight": torch.ones(2, 2),
        "model.position_ids": torch.arange(4),
        "mtp.fc.weight": torch.ones(2, 2),
        "v_head.summary.weight": torch.ones(1, 48),
    }
    rewrite(tmp_path, lambda x: extras | {"lm_head.weight": x["model.embed_tokens.weight"]})
    assert_matches(reference, generate(load(tmp_path)[0], [request([5, 6, 7])])[0])


def test_modelopt_is_named_before_any_weights_are_needed(tmp_path):
    AutoConfig.for_model("llama", **TINY).save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(ConfigError, match="a ModelOpt W4A8_AWQ checkpoint"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"}, "AWQ"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "GPTQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt"),
        ({"quant_method": "new"}, "new"),
        ({"bits": 4, "group_size": 64}, "a method that it does not name"),
    ],
)
def test_a_quantized_model_is_said_to_be_one(tmp_path, declared, named):
    save_tiny(tmp_path, "llama")
    amend_config(tmp_path, quantization_config=declared)
    with pytest.raises(ConfigError, match=f"it is quantized with {named}, which"):
        load(tmp_path)


def test_an_encoder_may_keep_its_training_head_but_not_a_scale(tmp_path):
    random_model(AutoModelForMaskedLM, AutoConfig.for_model("bert", **TINY)).save_pretrained(
        tmp_path
    )
    paths = {"source": str(tmp_path), "folder": str(tmp_path)}
    wanted = Load(**paths, context_length=8, options=LocalOptions(device="cpu"), task="embed")
    assert load_pooling_engine(wanted)[1].context_length == 8
    rewrite(tmp_path, lambda _: {"bert.encoder.layer.0.output.dense.weight_scale": torch.ones(1)})
    with pytest.raises(ConfigError, match=r"dense\.weight_scale`"):
        load_pooling_engine(wanted)


@pytest.mark.parametrize(
    ("file", "said"), [("m.Q4_K_M.gguf", "holds GGUF files"), ("adapter_config.json", "an adapter")]
)
def test_other_kinds_of_folder_are_named_whatever_lies_beside_them(smol, tmp_path, file, said):
    (tmp_path / file).write_text("{}")
    for beside in ("config.json", "tokenizer.json"):
        with pytest.raises(ConfigError, match=said):
            load_model_info(str(tmp_path))
        shutil.copy(smol.folder / beside, tmp_path)
    load_model_info(str(tmp_path))  # A remote executor needs no more.
    with pytest.raises(ConfigError, match=said):
        load(tmp_path)
