"""SmolLM2-135M against transformers in fp32."""

import pytest

from support.engines import assert_matches, generate, load, load_reference, request
from tokenlane.engine.checkpoint import download_weights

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


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_alone_mixed_and_after_a_prefix_hit(smol, reference, prompts, kernels):
    engine, _ = load(smol.folder, max_batch_tokens=32, kernels=kernels)
    (alone,) = generate(engine, [request(prompts[0], prompt_logprobs=1)])
    mixed = generate(
        engine, [request(prompts[1], 12), request(prompts[2]), request(prompts[0] + prompts[1])], 1
    )
    assert mixed[2].steps[0].cached_tokens == len(prompts[0]) // 16 * 16 > 0
    for result in (alone, *mixed):
        assert_matches(reference, result)


def test_after_preemption(smol, reference, prompts):
    engine, ready = load(smol.folder, kv_cache_memory="3MiB")
    assert ready.context_length == 128
    results = generate(engine, [request(prompt[:30], 40) for prompt in prompts])
    assert engine.scheduler.preemptions
    for result in results:
        assert_matches(reference, result)
