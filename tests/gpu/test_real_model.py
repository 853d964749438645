"""Trained weights against transformers in fp32."""

import pytest
import transformers

from support.engines import assert_matches, generate, load_reference, request
from support.gpus import SimulatedGpu, real_model
from tokenlane.engine.backends.cuda.kernels import attention
from tokenlane.engine.local.messages import Load, LocalOptions
from tokenlane.engine.worker.loader import load_engine

TEXTS = ["The harbour master counted the ships, and then he counted the boats. " * 2, "Once"]


# This model's logits are large, so transformers' own fp16 run is off by tenths too.
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.01), ("float16", 1.0)])
def test_a_real_model_matches_transformers(gpu, monkeypatch, dtype, tolerance):
    if isinstance(gpu, SimulatedGpu):  # less to interpret
        monkeypatch.setattr(attention, "_MOST_SPLITS", 1)
    folder = real_model()
    options = LocalOptions(dtype=dtype, max_batch_tokens=24, max_sequences=2)
    load = Load(source=folder, folder=folder, context_length=64, options=options)
    engine, ready = load_engine(load, gpu=gpu)
    assert "Triton kernels" in ready.notes[0]
    tokenizer, reference = (
        transformers.AutoTokenizer.from_pretrained(folder),
        load_reference(folder),
    )
    requests = [request(tokenizer.encode(text), 6, prompt_logprobs=1) for text in TEXTS]
    for result in generate(engine, requests, stagger=2):
        assert_matches(reference, result, tolerance)
