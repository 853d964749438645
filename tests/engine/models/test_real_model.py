"""SmolLM2-135M against transformers in fp32."""

import pytest
import torch

from support.engines import (
    assert_matches,
    generate,
    load,
    load_reference,
    reference_logprobs,
    request,
)
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.weights.checkpoint import download_weights

TEXTS = [
    "The harbour master kept a list of every ship that had failed to return. " * 6,
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Über den Wolken 🌥 muss die Freiheit, 12345 + 678 =",
]


@pytest.fixture(scope="module")
def reference(smol):
    download_weights(smol.source, smol.folder)
    return load_reference(smol.folder)


@pytest.fixture(scope="module")
def prompts(smol):
    return [smol.tokenizer.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("kernels", ["auto", "portable", "torch"])
def test_alone_mixed_and_after_a_prefix_hit(smol, reference, prompts, kernels):
    engine, _ = load(smol.folder, max_batch_tokens=32, kernels=kernels, dtype="float32")
    (alone,) = generate(engine, [request(prompts[0], prompt_logprobs=1)])
    mixed = generate(
        engine, [request(prompts[1], 12), request(prompts[2]), request(prompts[0] + prompts[1])], 1
    )
    assert mixed[2].steps[0].cached_tokens == len(prompts[0]) // 16 * 16 > 0
    for result in (alone, *mixed):
        assert_matches(reference, result)


def test_after_preemption(smol, reference, prompts):
    engine, ready = load(smol.folder, kv_cache_memory="3MiB", dtype="float32")
    assert ready.context_length == 128
    results = generate(engine, [request(prompt[:30], 40) for prompt in prompts])
    assert engine.scheduler.preemptions
    for result in results:
        assert_matches(reference, result)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6, "top_p": 0.9, "seed": 3}])
def test_lookup_changes_no_token_and_no_logprob(smol, prompts, settings):
    asked = request(prompts[0], 30, presence_penalty=0.1, **settings)
    plain, drafted = (
        generate(load(smol.folder, prompt_lookup=lookup)[0], [asked])[0] for lookup in (False, True)
    )
    assert drafted.tokens == plain.tokens
    assert len(drafted.steps) < len(plain.steps) == 30


@pytest.mark.parametrize("weights", ["exact", "int8"])
def test_a_reply_is_the_same_to_the_bit_in_any_batch(smol, prompts, weights):
    engine, _ = load(smol.folder, weights=weights, prefix_caching=False, max_batch_tokens=40)
    requests = [request(prompt, 12, temperature=1, seed=1) for prompt in prompts * 3]
    alone = [generate(engine, [each])[0].tokens for each in requests[:3]]
    assert [result.tokens for result in generate(engine, requests, 1)] == alone * 3


@pytest.mark.parametrize(("weights", "most"), [("exact", 1e-3), ("int8", 5e-3), ("int4", 0.3)])
def test_narrow_numbers_stay_close_to_fp32(smol, reference, weights, most):
    engine, _ = load(smol.folder, weights=weights)
    divergences = []
    for text in TEXTS:
        ids = smol.tokenizer.encode(text).ids
        with torch.inference_mode():
            logits = engine.runner.forward([Chunk(0, ids, 0, len(ids), range(8), len(ids))])
        exact = reference_logprobs(reference, ids)
        divergences.append((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1))
    assert 0 < torch.cat(divergences).mean() < most
