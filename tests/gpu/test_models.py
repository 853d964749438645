"""Tiny models from start-up to tokens: kernels, graphs, their self-checks, and memory."""

import random
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from support.adapters import save_adapter
from support.engines import TINY, assert_matches, generate, request, save_tiny
from support.families import DELTA_NET, FAMILIES, GEMMA_4_SMALL, SHARED
from support.gpus import SimulatedGpu
from tokenlane.engine.backends import cuda
from tokenlane.engine.backends.cuda import graphs
from tokenlane.engine.backends.cuda.kernels import attention, elementwise, grouped, sampling
from tokenlane.engine.backends.scaling import dequantize, quantize_in_rows
from tokenlane.engine.local.messages import Load, LocalOptions
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS
from tokenlane.engine.worker.loader import load_engine
from tokenlane.pipeline.errors import ConfigError

SMALL = TINY | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def less_to_interpret(gpu, monkeypatch):
    if isinstance(gpu, SimulatedGpu):
        monkeypatch.setattr(graphs, "_MOST_SHORT_ROWS", 4)
        monkeypatch.setattr("tokenlane.engine.worker.loader._PROMPT_LOGIT_ROWS", 4)
        monkeypatch.setattr(attention, "_PROGRAMS", 1)


def load(gpu, folder, context_length=64, adapters=(), **options):
    options = LocalOptions(**{"max_batch_tokens": 24, "max_sequences": 4} | options)
    source = str(folder)
    return load_engine(
        Load(
            source=source,
            folder=source,
            context_length=context_length,
            options=options,
            adapters=dict(adapters),
        ),
        gpu=gpu,
    )


def check_generation(engine, reference, tolerance=1e-3):
    """The second prompt is cut, and shares a step with the first's decoding. Three make padding."""
    rng = random.Random(1)
    prompts = [rng.choices(range(3, 200), k=length) for length in (2, 26, 1)]
    for result in generate(engine, [request(prompt, 5) for prompt in prompts], stagger=1):
        assert_matches(reference, result, tolerance)


def test_the_fast_path_matches_transformers_through_padded_graphs(gpu, tmp_path, monkeypatch):
    reference = save_tiny(tmp_path, "llama", base=SMALL)
    replays, capture = [], gpu.capture

    def counted(work):
        replay = capture(work)
        return lambda: replays.append(replay())

    monkeypatch.setattr(gpu, "capture", counted)
    engine, ready = load(gpu, tmp_path)
    assert "Triton kernels" in ready.notes[0]
    assert any(note.startswith("CUDA graphs") for note in ready.notes), ready.notes
    layers = engine.runner._model._space.caches.values()
    caches = [x for cache in layers for x in (cache.keys, cache.values)]
    with torch.inference_mode():
        for cache in caches:
            cache.fill_(torch.nan)
    replays.clear()
    check_generation(engine, reference)
    assert len(replays) >= 4
    # A slot for each token but the last of each reply, which an overlapped step may have computed.
    for cache in caches:
        written = ~cache.flatten(0, 1).flatten(1).isnan().all(1)
        assert 2 + 26 + 1 + 3 * 4 <= written.sum() <= 2 + 26 + 1 + 3 * 5


CAPPED = {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 1.0}


@pytest.mark.parametrize(
    ("route", "model_type", "settings", "tolerance"),
    [
        ("paged", "gemma2", CAPPED | {"num_hidden_layers": 1}, 1e-3),
        ("own cache", "mamba", {}, 1e-3),
        (
            "fast",
            "qwen3_5_moe_text",
            DELTA_NET | SHARED | {"layer_types": DELTA_NET["layer_types"][:2]},
            1e-3,
        ),
        *(
            pytest.param("fast", kind, TINY | own, 1e-3, marks=slow)
            for kind, own in FAMILIES.values()
        ),
        pytest.param("fast", "qwen3", {"head_dim": 64, "dtype": torch.bfloat16}, 0.3, marks=slow),
        pytest.param(
            "fast", "mistral", {"sliding_window": 9, "dtype": torch.half}, 0.05, marks=slow
        ),
        pytest.param("fast", "smollm3", {"no_rope_layer_interval": 2}, 1e-3, marks=slow),
        pytest.param(
            "fast", "granite", {"residual_multiplier": 0.4, "logits_scaling": 2.0}, 1e-3, marks=slow
        ),
        pytest.param("fast", "olmo2", {}, 1e-3, marks=slow),
        pytest.param("fast", "qwen2", {}, 1e-3, marks=slow),
        pytest.param("paged", "gpt2", {}, 1e-3, marks=slow),
    ],
)
def test_other_models_match_transformers(gpu, tmp_path, route, model_type, settings, tolerance):
    reference = save_tiny(tmp_path, model_type, base=SMALL, **settings)
    engine, ready = load(gpu, tmp_path)
    assert route in ready.notes[0]
    assert not [note for note in ready.notes if "slower" in note]
    check_generation(engine, reference, tolerance)
    assert bool(engine.take_statistics().overlapped_steps) == (route != "own cache")


def save_hybrid(folder, monkeypatch, family):
    """In 16 bits, and with graphs so small that the second prompt's first chunk is too long."""
    monkeypatch.setattr(graphs, "MOST_ROWS", 20)
    kind, own = FAMILIES[family]
    own = TINY | own | {"num_hidden_layers": 2, "layer_types": own["layer_types"][:2]}
    return save_tiny(folder, kind, torch.float16, **own)


@slow
@pytest.mark.parametrize("family", ["qwen3.5", "granite4"])
def test_long_chunks_of_a_hybrid_go_to_the_library(gpu, chunkwise, tmp_path, monkeypatch, family):
    reference, lengths = save_hybrid(tmp_path, monkeypatch, family), []
    engine, ready = load(gpu, tmp_path, prefix_caching=False)
    assert not ready.fallbacks, ready.notes
    recur = chunkwise.recur
    monkeypatch.setattr(
        chunkwise, "recur", lambda *x, **named: lengths.append(len(x[0])) or recur(*x, **named)
    )
    check_generation(engine, reference, 0.05)
    assert min(lengths) > 20


@slow
def test_without_that_library_a_hybrid_runs_and_says_so(gpu, tmp_path, monkeypatch):
    reference = save_hybrid(tmp_path, monkeypatch, "qwen3.5")
    monkeypatch.setitem(sys.modules, f"{cuda.__name__}.kernels.chunkwise", None)
    monkeypatch.delattr(cuda.kernels, "chunkwise", raising=False)
    engine, ready = load(gpu, tmp_path, prefix_caching=False)
    assert "Triton kernels" in ready.notes[0]
    assert any("flash-linear-attention" in note for note in ready.notes)
    assert ready.fallbacks == ("chunkwise_recurrence",)
    check_generation(engine, reference, 0.05)


@slow
@pytest.mark.parametrize("sound", [True, False])
def test_large_steps_of_experts_go_to_torch_if_it_is_sound(gpu, tmp_path, monkeypatch, sound):
    calls, product = [], torch.nn.functional.grouped_mm if sound else refuse
    monkeypatch.setattr(graphs, "MOST_ROWS", 20)
    monkeypatch.setattr(grouped, "architecture", lambda: 90)
    reference = save_tiny(tmp_path, "mixtral", torch.bfloat16, SMALL, num_local_experts=2)
    reference.set_experts_implementation("eager")
    monkeypatch.setattr(
        torch.nn.functional,
        "grouped_mm",
        lambda *x, **named: calls.append(x) or product(*x, **named),
    )
    engine, ready = load(gpu, tmp_path)
    assert ready.fallbacks == (() if sound else ("grouped_product",))
    calls.clear()
    check_generation(engine, reference, 0.3)
    assert bool(calls) == sound


@slow
def test_windows_have_tables_of_their_own(gpu, tmp_path):
    reference = save_tiny(tmp_path, "gemma4_text", **GEMMA_4_SMALL)
    engine, ready = load(gpu, tmp_path, context_length=128)
    assert engine.scheduler.windows and not ready.fallbacks
    for result in generate(engine, [request(range(5, 75), 12), request(range(5, 60))], stagger=4):
        assert_matches(reference, result, 1e-3)


@slow
def test_adapters_share_graphed_steps(gpu, tmp_path):
    pytest.importorskip("peft")
    references = {"": save_tiny(tmp_path, "llama", base=SMALL)}
    references["a"] = save_adapter(tmp_path / "a", references[""], r=4)
    engine, ready = load(gpu, tmp_path, adapters={"a": str(tmp_path / "a")})
    assert not ready.fallbacks
    for result in generate(engine, [request(range(5, 25), 4, adapter=x) for x in references]):
        assert_matches(references[result.request.adapter], result, 1e-3)


@slow
def test_many_streams_on_random_weights_agree_with_torch_kernels(gpu, tmp_path):
    """On a real device, with Llama 3's heads, long prompts, drafts and most of the buckets."""
    real = not isinstance(gpu, SimulatedGpu)
    heads, streams, longest = (32, 70, 3000) if real else (4, 2, 20)
    shape = {"hidden_size": heads * 128, "num_attention_heads": heads, "dtype": "bfloat16"}
    shape |= {"num_key_value_heads": heads // 4, "max_position_embeddings": 4096}
    transformers.LlamaConfig(**SMALL | shape).save_pretrained(tmp_path)
    options = {"weights": "random", "max_batch_tokens": 1024 if real else 24}
    options |= {"context_length": longest + 100, "max_sequences": 128 if real else 4}
    engine, ready = load(gpu, tmp_path, **options)
    assert not [note for note in ready.notes if "slower" in note]
    rng = random.Random(0)
    prompts = [rng.choices(range(200), k=rng.randint(1, longest)) for _ in range(streams)]
    results = generate(engine, [request(prompt, 3 + n) for n, prompt in enumerate(prompts)])

    engine, _ = load(gpu, tmp_path, kernels="torch", **options)
    whole = [
        request([*each.request.token_ids, *each.ids], 0, prompt_logprobs=0) for each in results
    ]
    for result, scored in zip(results, generate(engine, whole), strict=True):
        expected = scored.steps[0].prompt_logprobs[len(result.request.token_ids) :]
        assert [token.logprobs.logprob for token in result.tokens] == pytest.approx(
            [token.logprobs.logprob for token in expected], abs=0.3
        )


def refuse(*arguments, **options):
    raise RuntimeError("out of resources")


def spoil_norm(monkeypatch):
    norm = elementwise.rms_norm
    monkeypatch.setattr(elementwise, "rms_norm", lambda *args: norm(*args[:5]))  # no residual


def spoil_window(monkeypatch):
    attend = attention.attend

    def without_window(q, cache, *rest):
        attend(q, replace(cache, spec=replace(cache.spec, window=None)), *rest)

    monkeypatch.setattr(attention, "attend", without_window)


def spoil_large_steps(monkeypatch):
    silu = elementwise.gated
    monkeypatch.setattr(elementwise, "gated", lambda n, *x: (refuse if n > 9 else silu)(n, *x))


def spoil_sampling(monkeypatch):
    monkeypatch.setattr(sampling, "sample", lambda *arguments: None)


def remove_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith(f"{cuda.__name__}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(cuda, "fusion")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (spoil_norm, "the Norm kernel differs"),
        (spoil_window, "the Attention kernel differs"),
        (lambda monkeypatch: monkeypatch.setattr(attention, "attend", refuse), "out of resources"),
        (spoil_large_steps, "out of resources"),
        (spoil_sampling, "the sampling kernels differ"),
        (remove_triton, "ModuleNotFoundError"),
    ],
)
def test_without_sound_kernels_torch_runs_and_says_why(gpu, tmp_path, monkeypatch, spoil, reason):
    reference = save_tiny(tmp_path, "mistral", base=SMALL, sliding_window=4096)
    spoil(monkeypatch)
    engine, ready = load(gpu, tmp_path)
    assert "torch kernels" in ready.notes[0]
    assert any("falling back to torch" in note and reason in note for note in ready.notes)
    assert ready.fallbacks == ("kernels",)
    check_generation(engine, reference)


@pytest.mark.parametrize(
    ("capture", "reason"), [(refuse, "out of resources"), (lambda work: lambda: None, "differs")]
)
def test_without_sound_graphs_steps_run_eagerly(gpu, tmp_path, monkeypatch, capture, reason):
    reference = save_tiny(tmp_path, "llama", base=SMALL, num_hidden_layers=1)
    monkeypatch.setattr(gpu, "capture", capture)
    engine, ready = load(gpu, tmp_path, max_batch_tokens=2)
    assert "Triton kernels" in ready.notes[0]
    assert any("without CUDA graphs" in note and reason in note for note in ready.notes)
    assert ready.fallbacks == ("cuda_graphs",)
    assert_matches(reference, generate(engine, [request([5, 6], 2)])[0])


def test_the_cache_takes_its_share_of_what_the_warm_up_leaves(gpu, tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama", base=SMALL)
    block_bytes, measure = 2 * 2 * 24 * 4 * BLOCK_TOKENS, gpu.memory_to_spare

    def blocks(spare, **options):
        monkeypatch.setattr(gpu, "memory_to_spare", lambda work: min(measure(work), spare))
        engine, _ = load(gpu, tmp_path, 256, kernels="torch", max_sequences=8, **options)
        return engine.scheduler.pool.capacity

    assert blocks(100 * block_bytes) == 90
    assert blocks(100 * block_bytes, memory_fraction=0.25) == 25
    assert blocks(100 * block_bytes, kv_cache_memory=7 * block_bytes) == 7
    with pytest.raises(ConfigError, match="memory_fraction"):
        blocks(block_bytes)
    with pytest.raises(ConfigError, match=r"`kv_cache_memory` is .* but only"):
        blocks(block_bytes, kv_cache_memory="1GiB")


def test_a_model_that_does_not_fit_is_a_clear_error(gpu, tmp_path, monkeypatch):
    def run_out(work):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    save_tiny(tmp_path, "llama", base=SMALL)
    monkeypatch.setattr(gpu, "memory_to_spare", run_out)
    with pytest.raises(ConfigError, match=r"too little memory.*max_batch_tokens"):
        load(gpu, tmp_path, kernels="torch")


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"kernels": "portable"}])
def test_options_that_cannot_be_honoured_are_refused(gpu, tmp_path, options):
    save_tiny(tmp_path, "gpt2", base=SMALL)
    with pytest.raises(ConfigError, match=r"needs (`device: cpu`|the fast path: .*`gpt2`)"):
        load(gpu, tmp_path, **options)


@pytest.mark.parametrize("kind", ["int4", *(pytest.param(x, marks=slow) for x in ("int8", "fp8"))])
@torch.no_grad()
def test_quantized_weights_match_transformers_on_the_rounded_ones(gpu, tmp_path, kind):
    reference = save_tiny(tmp_path, "qwen2", base=SMALL, num_hidden_layers=1)
    for layer in reference.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(dequantize(*quantize_in_rows(layer.weight.to(gpu.device), kind)))
    engine, ready = load(gpu, tmp_path, weights=kind)
    assert not ready.fallbacks
    check_generation(engine, reference)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_overrides_the_config(gpu, tmp_path, dtype):
    reference = save_tiny(tmp_path, "llama", base=SMALL, num_hidden_layers=1)
    engine, _ = load(gpu, tmp_path, dtype=dtype, kernels="torch")
    assert engine.runner.cache_spec.bytes_per_token == 2 * 24 * 2
    assert_matches(reference, generate(engine, [request([5, 6], 2)])[0], 0.2)
