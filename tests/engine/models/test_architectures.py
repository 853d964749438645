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
from support.families import ALTERNATING, EXPERTS, FAMILIES, HYBRIDS, MULTIPLIERS
from tokenlane.pipeline.errors import ConfigError

FAST, PAGED, OWN = "fast path", "paged attention", "own cache"
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ALTERNATING}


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
    **{name: (FAST, *family) for name, family in FAMILIES.items()},
    "qwen3-moe-unnormalized": (FAST, "qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
    # Its window is in its mask alone, and longer than the start-up trial.
    "qwen2-moe": (PAGED, "qwen2_moe", EXPERTS | SLIDING | {"sliding_window": 40}),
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

    engine, _ = load(tmp_path, dtype="float32")
    engine.scheduler.pool.capacity = 7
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
        *FAMILIES,
    ],
)
def test_torch_kernels_match_transformers(name, tmp_path):
    _, model_type, settings = MODELS[name]
    reference = save_tiny(tmp_path, model_type, **settings)
    engine, ready = load(tmp_path, kernels="torch", max_batch_tokens=24)
    assert "torch kernels" in ready.notes[0]
    first, *others = prompts(75, 19, 1)
    results = generate(engine, [request(p) for p in (first, *others, first + others[0])], stagger=1)
    assert results[-1].steps[0].cached_tokens == 64
    for result in results:
        assert_matches(reference, result, tolerance=1e-3)


@pytest.mark.parametrize(("model_type", "route"), [("phi3", FAST), ("ministral", OWN)])
def test_longrope_switches_frequencies_for_the_whole_sequence(tmp_path, model_type, route):
    reference = save_tiny(tmp_path, model_type, head_dim=12, **LONGROPE | ORIGINAL)
    engine, ready = load(tmp_path, dtype="float32", kernels="torch")
    assert route in ready.notes[0]
    (prompt,) = prompts(50)
    # Their prefixes are the same, but their keys are not.
    for result in generate(engine, [request(prompt[:n], 8) for n in (20, 28, 50)], stagger=1):
        history = list(result.request.token_ids)
        for token in result.tokens:
            expected = reference_logprobs(reference, history)[-1, token.id].item()
            assert token.logprobs.logprob == pytest.approx(expected, abs=1e-3)
            history.append(token.id)


@pytest.mark.parametrize("model_type", ["gpt_neox", "gemma2"])
def test_rounded_weights_keep_paged_attention_outside_the_fast_path(tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    assert load(tmp_path, weights="int8")[1].fallbacks == ("fast_path",)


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


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3.5-moe", "granite4-moe", "lfm2-moe", "nemotron3"]
)
def test_experts_as_transformers_holds_them_in_memory(name, tmp_path):
    model_type, settings = FAMILIES[name]
    reference = save_tiny(tmp_path / "original", model_type, **settings)
    reference.save_pretrained(tmp_path, save_original_format=False)
    engine, ready = load(tmp_path, kernels="torch")
    assert FAST in ready.notes[0]
    assert_matches(reference, generate(engine, [request(prompts(20)[0])])[0], 1e-3)


@pytest.mark.parametrize("name", ["granite4-moe", "qwen3.5-moe", "gemma4-small", "gpt-oss"])
@pytest.mark.parametrize("weights", ["exact", "int4"])
def test_an_output_does_not_depend_on_its_batch(name, weights, tmp_path):
    model_type, settings = FAMILIES[name]
    save_tiny(tmp_path, model_type, torch.bfloat16, **settings)
    requests = [request(prompt, 12) for prompt in prompts(75, 19, 1, 40, 3, 9)]
    alone = generate(load(tmp_path, weights=weights, max_sequences=1)[0], requests)
    together = generate(load(tmp_path, weights=weights, max_batch_tokens=23)[0], requests)
    assert [x.tokens for x in alone] == [x.tokens for x in together]


@pytest.mark.parametrize("name", [HYBRIDS[0], "gemma4-small", "gpt-oss", "nemotron3"])
def test_random_weights_need_only_the_config(name, tmp_path):
    model_type, settings = FAMILIES[name]
    save_tiny(tmp_path, model_type, **settings)
    (tmp_path / "model.safetensors").unlink()
    (result,) = generate(load(tmp_path, weights="random")[0], [request(prompts(20)[0])])
    assert len(result.ids) == 8


def test_a_hybrids_state_counts_against_the_cache(tmp_path):
    save_tiny(tmp_path, FAMILIES["qwen3.5"][0], **FAMILIES["qwen3.5"][1])
    spec = load(tmp_path)[0].runner.cache_spec
    engine, ready = load(tmp_path, kv_cache_memory=(memory := 5 * spec.bytes_per_sequence))
    blocks, states = engine.scheduler.pool.capacity, engine.scheduler.states.pool.capacity
    assert states == 2
    assert (
        0
        <= memory - states * spec.bytes_per_sequence - blocks * 16 * spec.bytes_per_token
        < 16 * spec.bytes_per_token
    )
    assert any("no speculative decoding" in note for note in ready.notes)
    assert all(len(x.ids) == 8 for x in generate(engine, [request(p) for p in prompts(40, 30, 20)]))
    with pytest.raises(ConfigError, match="recurrent state needs"):
        load(tmp_path, kv_cache_memory=spec.bytes_per_sequence)


@pytest.mark.parametrize("name", ["gemma3", "gemma4-small", "mistral", "gemma2"])
def test_windows_let_a_longer_context_fit(name, tmp_path):
    _, model_type, settings = MODELS[name]
    reference = save_tiny(tmp_path, model_type, **settings)
    memory = load(tmp_path)[0].runner.cache_spec.bytes_per_token * 208
    engine, ready = load(tmp_path, kv_cache_memory=memory, max_batch_tokens=16, kernels="torch")
    ready_native = load(tmp_path, kv_cache_memory=memory, max_batch_tokens=16)[1]
    assert ready_native.context_length == 256
    (result,) = generate(engine, [request(prompts(ready.context_length - 8)[0])])
    assert_matches(reference, result, 1e-3)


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
