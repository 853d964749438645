"""LoRA adapters, against PEFT's merged models."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import schemes
from support.adapters import save_adapter
from support.engines import assert_matches, generate, load, request, save_tiny
from support.families import FAMILIES
from tokenlane import ConfigError
from tokenlane.adapter_files import locate_adapter

PROMPT = list(range(10, 60))
VARIED = {
    "all": {},
    "few": {"r": 5, "target_modules": ["v_proj", "down_proj"], "use_rslora": True, "lora_alpha": 3},
    "uneven": {"r": 20, "rank_pattern": {"o_proj": 3}, "alpha_pattern": {r"2\.mlp\.up_proj": 40}},
}


def check(folder, base, adapters, tolerance, **options):
    references = {name: save_adapter(folder / name, base, **own) for name, own in adapters.items()}
    engine, _ = load(
        folder, adapters={x: folder / x for x in adapters}, max_batch_tokens=23, **options
    )
    references[""] = base
    requests = [request(PROMPT, adapter=name) for name in references]
    results = generate(engine, requests * 2, stagger=1)
    for result in results:
        assert_matches(references[result.request.adapter], result, tolerance)
    assert len({result.tokens[0].logprobs.logprob for result in results[: len(requests)]}) == len(
        requests
    )
    return results


@pytest.mark.parametrize(("kernels", "tolerance"), [("auto", 0.05), ("torch", 1e-3)])
def test_adapters_share_a_batch_but_no_prefix(tmp_path, kernels, tolerance):
    results = check(tmp_path, save_tiny(tmp_path, "llama"), VARIED, tolerance, kernels=kernels)
    assert [result.steps[0].cached_tokens for result in results] == [0] * 4 + [48] * 4


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("phi3", "all-linear"),
        ("qwen3.5", "all-linear"),
        ("gemma4-small", "all-linear"),
        ("qwen3-next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"]),
        ("granite4", ["in_proj", "input_linear", "k_proj"]),
    ],
)
def test_projections_that_are_stored_fused(tmp_path, name, targets):
    base = save_tiny(tmp_path, FAMILIES[name][0], **FAMILIES[name][1])
    check(tmp_path, base, {"a": {"target_modules": targets}}, 1e-3, kernels="torch")


def test_on_a_quantized_base(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 640, "num_hidden_layers": 2}
    base = deepcopy(save_tiny(tmp_path, "llama", **sizes))
    values = schemes.quantize_checkpoint(tmp_path, schemes.gptq, "asymmetric desc_act")
    base.load_state_dict(values, strict=False)
    check(tmp_path, base, {"a": {"spread": 0.05}}, 0.1, dtype="float32")


def test_an_output_does_not_depend_on_the_other_rows_adapters(tmp_path):
    base = save_tiny(tmp_path, "llama")
    for name, settings in VARIED.items():
        save_adapter(tmp_path / name, base, **settings)
    options = {"adapters": {name: tmp_path / name for name in VARIED}, "weights": "int8"}
    requests = [request(PROMPT[n:], adapter=name) for n, name in enumerate([*VARIED, ""] * 2)]
    alone = generate(load(tmp_path, max_sequences=1, **options)[0], requests)
    together = generate(load(tmp_path, **options)[0], requests)
    assert [x.tokens for x in alone] == [x.tokens for x in together]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"use_dora": True}, "`use_dora`"),
        ({"modules_to_save": ["lm_head"]}, "`modules_to_save`"),
        ({"init_lora_weights": "olora"}, "`init_lora_weights`"),
        ({"target_modules": ["lm_head"]}, "changes `lm_head`"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A`"),
    ],
)
def test_what_would_differ_from_peft_is_refused_by_name(tmp_path, settings, said):
    save_adapter(tmp_path / "a", save_tiny(tmp_path, "llama"), **settings)
    with pytest.raises(ConfigError, match=said):
        load(tmp_path, adapters={"a": locate_adapter("a", str(tmp_path / "a"))})


def test_an_initialization_that_is_not_known_to_leave_the_base_alone_is_refused(tmp_path):
    save_adapter(tmp_path / "a", save_tiny(tmp_path, "llama"))
    file = tmp_path / "a/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": "astra"}))
    with pytest.raises(ConfigError, match="`init_lora_weights`"):
        locate_adapter("a", str(file.parent))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    save_adapter(adapter := tmp_path / "a", save_tiny(tmp_path / "other", "llama", hidden_size=64))
    save_tiny(tmp_path, "llama")
    with pytest.raises(ConfigError, match="made for another model"):
        load(tmp_path, adapters={"a": adapter})
    weights = load_file(file := adapter / "adapter_model.safetensors")
    save_file({name: x.clone() for name, x in list(weights.items())[1:]}, file)
    with pytest.raises(ConfigError, match="no matching pair"):
        load(tmp_path, adapters={"a": adapter})
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="cannot be read"):
        load(tmp_path, adapters={"a": adapter})
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(ConfigError, match="only LoRA"):
        locate_adapter("a", str(adapter))


def test_adapters_need_the_fast_path(tmp_path):
    save_adapter(tmp_path / "a", save_tiny(tmp_path, "gpt_neox"))
    with pytest.raises(ConfigError, match="an adapter needs the fast path: no family"):
        load(tmp_path, adapters={"a": tmp_path / "a"})


@torch.no_grad()
def test_matrices_far_outside_fp16s_range(tmp_path):
    merged = save_adapter(tmp_path / "a", save_tiny(tmp_path, "llama"))
    weights = load_file(file := tmp_path / "a/adapter_model.safetensors")
    save_file({name: x * (1e7 if "lora_A" in name else 1e-7) for name, x in weights.items()}, file)
    engine, _ = load(tmp_path, adapters={"a": tmp_path / "a"})
    assert_matches(merged, generate(engine, [request(PROMPT, adapter="a")])[0])
