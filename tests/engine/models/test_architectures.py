"""Tiny random models of each kind, against transformers in fp32."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import (
    assert_matches,
    generate,
    load,
    load_reference,
    reference_logprobs,
    request,
    save_tiny,
)
from tokenlane.pipeline.errors import ConfigError

FAST, PAGED, OWN = "fast path", "paged attention", "own cache"
ALTERNATING = ["sliding_attention", "full_attention"] * 2
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ALTERNATING}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 32}
LONGROPE = rope("longrope", short_factor=[1.0] * 6, long_factor=[3.0] * 6, factor=8.0, **ORIGINAL)

MODELS = {
    "llama": (FAST, "llama", {}),
    "llama-bf16-tied": (FAST, "llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
    "llama-fp16": (FAST, "llama", {"dtype": torch.float16}),
    "llama-biases": (FAST, "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama-linear": (FAST, "llama", rope("linear", factor=4.0)),
    "llama-dynamic": (FAST, "llama", rope("dynamic", factor=4.0)),
    "llama3": (
        FAST,
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "mistral": (FAST, "mistral", {"sliding_window": 21}),
    "qwen2-yarn": (FAST, "qwen2", rope("yarn", factor=8.0, **ORIGINAL)),
    "qwen2-sliding": (FAST, "qwen2", SLIDING),
    "qwen3": (FAST, "qwen3", {"head_dim": 32}),
    "smollm3": (FAST, "smollm3", {"no_rope_layer_interval": 2}),
    "granite": (FAST, "granite", MULTIPLIERS),
    "granite-tied-biases": (
        FAST,
        "granite",
        MULTIPLIERS | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "olmo2": (FAST, "olmo2", {}),
    "olmo2-bf16": (FAST, "olmo2", {"dtype": torch.bfloat16, "num_key_value_heads": 4}),
    "llama-gelu": (PAGED, "llama", {"hidden_act": "gelu"}),
    "gpt2": (PAGED, "gpt2", {}),
    "gpt-neox": (PAGED, "gpt_neox", {}),
    "gemma2": (
        PAGED,
        "gemma2",
        {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 1.0},
    ),
    "gemma3": (
        PAGED,
        "gemma3_text",
        {"head_dim": 16, "sliding_window": 40, "layer_types": ALTERNATING},
    ),
    # With other weights, the fp16 cache may tip a near tie between experts. Torch kernels do not.
    "mixtral": (PAGED, "mixtral", {"num_local_experts": 4}),
    "qwen3-moe": (PAGED, "qwen3_moe", EXPERTS),
    # Its window is in its mask alone, and longer than the start-up trial.
    "qwen2-moe": (PAGED, "qwen2_moe", EXPERTS | SLIDING | {"sliding_window": 40}),
    "gpt-oss": (PAGED, "gpt_oss", {"head_dim": 16, "num_local_experts": 4, "sliding_window": 9}),
    "lfm2": (OWN, "lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
    "qwen3.5": (
        OWN,
        "qwen3_5_text",
        {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    # Every layer has attention, and a recurrent state beside it.
    "falcon-h1": (
        OWN,
        "falcon_h1",
        {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    ),
    "mamba": (OWN, "mamba", {}),
    "bloom": (OWN, "bloom", {}),
}


def prompts(*lengths):
    rng = random.Random(1)
    return [rng.choices(range(3, 200), k=length) for length in lengths]


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers(name, tmp_path):
    route, model_type, settings = MODELS[name]
    reference = save_tiny(tmp_path, model_type, **settings)
    engine, ready = load(tmp_path, max_batch_tokens=24, dtype="float32")
    assert route in ready.notes[0], ready.notes
    long, short, single, other = prompts(75, 19, 1, 40)

    (alone,) = generate(engine, [request(long)])
    mixed = generate(
        engine,
        [
            request(short, 30),
            request(other, prompt_logprobs=2),
            request(single),
            request(long + short),
        ],
        stagger=1,
    )
    assert mixed[-1].steps[0].cached_tokens == (0 if route == OWN else 64)

    memory = engine.runner.cache_spec.bytes_per_token * 16 * 7
    engine, _ = load(tmp_path, kv_cache_memory=memory, dtype="float32")
    squeezed = generate(engine, [request(prompt, 30) for prompt in prompts(30, 31, 29)])
    assert engine.scheduler.preemptions

    for result in (alone, *mixed, *squeezed):
        assert_matches(reference, result)


@pytest.mark.parametrize(
    "name",
    [
        "llama-bf16-tied",
        "llama-biases",
        "qwen3",
        "granite",
        "olmo2",
        "gemma2",
        "gpt-oss",
        "mixtral",
    ],
)
def test_torch_kernels_match_transformers(name, tmp_path):
    _, model_type, settings = MODELS[name]
    reference = save_tiny(tmp_path, model_type, **settings)
    engine, ready = load(tmp_path, kernels="torch", max_batch_tokens=24)
    assert "torch kernels" in ready.notes[0]
    for result in generate(engine, [request(p) for p in prompts(75, 19, 1)], stagger=1):
        assert_matches(reference, result, tolerance=1e-3)


def test_longrope_switches_frequencies_for_the_whole_sequence(tmp_path):
    reference = save_tiny(tmp_path, "llama", **LONGROPE)
    engine, _ = load(tmp_path)
    for result in generate(engine, [request(prompt, 8) for prompt in prompts(28, 50)]):
        history = list(result.request.token_ids)
        for token in result.tokens:
            expected = reference_logprobs(reference, history)[-1, token.id].item()
            assert token.logprobs.logprob == pytest.approx(expected, abs=1e-3)
            history.append(token.id)


def test_without_the_native_library_torch_runs_and_says_so(tmp_path, monkeypatch):
    reference = save_tiny(tmp_path, "llama")
    monkeypatch.setattr(
        "tokenlane.engine.backends.cpu.kernels.binding.find_spec", lambda name: None
    )
    engine, ready = load(tmp_path)
    assert any("falling back to torch" in note and "compiler" in note for note in ready.notes)
    assert_matches(reference, generate(engine, [request(prompts(20)[0])])[0])


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_projections_of_one_input_may_differ_in_format(kernels, tmp_path):
    save_tiny(tmp_path, "llama")
    weights = load_file(tmp_path / "model.safetensors")
    for name in weights:
        dtype = {"k_proj": torch.bfloat16, "gate_proj": torch.float16}.get(name.split(".")[-2])
        weights[name] = weights[name].to(dtype)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    engine, ready = load(tmp_path, kernels=kernels)
    assert FAST in ready.notes[0]
    assert_matches(load_reference(tmp_path), generate(engine, [request(prompts(20)[0])])[0])


@pytest.mark.parametrize("name", ["qwen2-sliding", "gemma3"])
def test_a_runner_declares_each_layers_window(name, tmp_path):
    _, model_type, settings = MODELS[name]
    save_tiny(tmp_path, model_type, **settings)
    cache = load(tmp_path)[0].runner.cache_spec
    assert [layer.window for layer in cache.layers] == [settings["sliding_window"], None] * 2
    assert cache.chunks_prompts and cache.shares_prefixes and cache.rolls_back


def test_a_recurrent_model_declares_its_state(tmp_path):
    config = save_tiny(tmp_path, "mamba").config
    engine, ready = load(tmp_path)
    cache = engine.runner.cache_spec
    floats = config.intermediate_size * (config.state_size + config.conv_kernel)
    assert cache.bytes_per_sequence == config.num_hidden_layers * floats * 4
    assert not (cache.chunks_prompts or cache.shares_prefixes or cache.rolls_back)
    assert any("recurrent state" in note for note in ready.notes)


def test_sharded_weights(tmp_path):
    reference = save_tiny(tmp_path / "whole", "llama")
    reference.save_pretrained(tmp_path, max_shard_size="60KB")
    engine, ready = load(tmp_path)
    assert FAST in ready.notes[0]
    assert_matches(reference, generate(engine, [request(prompts(20)[0])])[0])


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
def test_missing_weights_are_refused(model_type, tmp_path):
    save_tiny(tmp_path, model_type)
    weights = load_file(tmp_path / "model.safetensors")
    del weights[next(name for name in weights if ".1.mlp" in name and name.endswith("weight"))]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match=r"lack `.*\.1\.mlp"):
        load(tmp_path)
