"""The engine on a GPU against the device's own limits and against transformers, in one run.

    python benchmarks/gpu.py [FOLDER]

The model has random weights in the shape of FOLDER's config.json, or else of Llama-3-8B. Nothing
is downloaded. The engine runs in this process, so HTTP and the chains are not measured.
"""

import json
import multiprocessing
import random
import string
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
import transformers

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.local.messages import Grammar, GrammarVocabulary, Load, LocalOptions
from tokenlane.engine.weights.random import random_model
from tokenlane.engine.worker.loader import load_engine
from tokenlane.pipeline.executor import GenerationRequest
from tokenlane.processors.formats.grammar import json_value

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
RECORD = {"name": {"type": "string"}, "age": {"type": "integer"}, "member": {"type": "boolean"}}
SCHEMA = {
    "type": "array",
    "minItems": 30,  # so that no reply ends early
    "items": {"type": "object", "properties": RECORD, "required": list(RECORD)},
}
PEER_SECONDS = 300


@dataclass(frozen=True)
class Sizes:
    streams: int = 64
    prompt: int = 512
    reply: int = 128
    long_prompt: int = 4096
    rounds: int = 3
    copied_bytes: int = 1 << 31
    matrix: int = 8192


def typical(measure: Callable[[], float], rounds: int) -> float:
    """The median, after one round to warm up."""
    return median([measure() for _ in range(1 + rounds)][1:])


def prompts(config: Any, count: int, length: int) -> list[list[int]]:
    """New ones each time, so that no prefix cache helps."""
    return [random.choices(range(config.vocab_size), k=length) for _ in range(count)]


def limits(gpu: Gpu, dtype: torch.dtype, sizes: Sizes) -> tuple[float, float]:
    """Bytes read and written per second in a copy, and operations per second in a product."""

    def per_second(work: Callable[[], object]) -> float:
        gpu.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            work()
        gpu.synchronize()
        return 10 / (time.perf_counter() - start)

    source, target = torch.ones(2, sizes.copied_bytes // 4, device=gpu.device)
    a, b = torch.randn(2, sizes.matrix, sizes.matrix, dtype=dtype, device=gpu.device)
    copies = typical(lambda: per_second(lambda: target.copy_(source)), sizes.rounds)
    products = typical(lambda: per_second(lambda: a @ b.T), sizes.rounds)
    return copies * 2 * sizes.copied_bytes, products * 2 * sizes.matrix**3


def peer_rate(config: Any, device: torch.device, sizes: Sizes) -> float:
    """Tokens per second in transformers' continuous batching, with its start-up left out."""
    model = random_model(config, config.dtype, device)
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    # Twice the cache that it needs, and steps as large as ours. All else is its own choice.
    blocks = 2 * sizes.streams * -(-(sizes.prompt + sizes.reply) // 256) + 8
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=blocks, max_batch_tokens=sizes.long_prompt
    )
    with model.continuous_batching_context_manager(
        generation_config=greedy, continuous_batching_config=batching
    ) as manager:

        def rate() -> float:
            inputs = prompts(config, sizes.streams, sizes.prompt)
            start, tokens = time.perf_counter(), 0
            manager.add_requests(inputs, max_new_tokens=sizes.reply)
            for _ in inputs:
                if (result := manager.get_result(timeout=PEER_SECONDS)) is None or result.error:
                    raise RuntimeError(result.error if result else "it gave no result")
                tokens += len(result.generated_tokens)
            return tokens / (time.perf_counter() - start)

        return typical(rate, sizes.rounds)


def schema_matchers(vocabulary_size: int) -> Callable[[], Any]:
    """Over a made-up vocabulary: an end token, the characters, words and punctuation."""
    from tokenlane.engine.grammar.lowering import compile_grammar
    from tokenlane.engine.grammar.matching import Grammars

    rng, pieces = random.Random(0), dict.fromkeys(["", *string.printable])
    while len(pieces) < vocabulary_size:
        if len(pieces) % 100:
            piece = rng.choices(string.ascii_lowercase, k=rng.randint(1, 7))
        else:  # Masks spend their time on tokens with a quote, which are 1% of Llama 3's.
            piece = rng.sample('",:.)]};>/=\n', k=rng.randint(1, 4))
            piece[rng.randrange(len(piece))] = '"'
        pieces[rng.choice(["", " "]) + "".join(piece)] = None
    tokens = [piece.encode() for piece in pieces]
    grammars = Grammars(GrammarVocabulary(tokens=tokens, end_ids=[0], control_ids=[]))
    compiled = compile_grammar(json.dumps(json_value(SCHEMA)).encode(), grammars.tokenizer)
    grammar = Grammar(b"schema", compiled.serialize_json().encode())
    return lambda: grammars.matcher(grammar, [0])


def arrivals(engine: Any, inputs: list[list[int]], reply: int, matcher: Any = None) -> list[float]:
    """The seconds from the start to each token."""
    start, times = time.perf_counter(), []
    for index, ids in enumerate(inputs):
        request = GenerationRequest(token_ids=tuple(ids), max_tokens=reply, temperature=0)
        engine.add(index, request, matcher and matcher())
    while engine.busy:
        outputs = engine.step()
        if outputs.failures:
            raise RuntimeError(outputs.failures[0][1])
        now = time.perf_counter() - start
        times += [now for _, step in outputs.steps for _ in step.tokens]
    return times


def report(name: str, rate: float, against: str, other: float, target: float) -> None:
    ratio = rate / other
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{name}: {rate:.0f} tokens/s, {ratio:.2f} of {against}. Target {target}: {verdict}")


def run(folder: str, gpu: Gpu, sizes: Sizes) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    config.dtype = config.dtype or torch.float32
    bandwidth, peak = limits(gpu, config.dtype, sizes)
    print(f"Copy: {bandwidth / 1e9:.0f} GB/s. Matrix product: {peak / 1e12:.1f} TFLOP/s.")
    # In a process of its own, which gives its memory back and can be stopped.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            peer = pool.apply_async(peer_rate, (config, gpu.device, sizes)).get(PEER_SECONDS)
        except Exception as error:
            peer = None
            print(f"transformers could not be measured: {error!r}")

    # Random weights soon repeat themselves, which prompt lookup would turn into speed.
    options = LocalOptions(weights="random", prompt_lookup=False)
    context = max(sizes.long_prompt + 1, sizes.prompt + sizes.reply)
    load = Load(source=folder, folder=folder, context_length=context, options=options)
    engine, ready = load_engine(load, gpu=gpu)
    print(*ready.notes, sep="\n")
    outline = random_model(config, config.dtype, torch.device("meta"))
    layers = sum(parameter.numel() for parameter in outline.model.layers.parameters())

    def decoding() -> float:
        times = arrivals(engine, prompts(config, 1, sizes.prompt), sizes.reply)
        return (len(times) - 1) / (times[-1] - times[0])

    def prefill() -> float:
        return sizes.long_prompt / arrivals(engine, prompts(config, 1, sizes.long_prompt), 1)[0]

    def streams(matcher: Any = None) -> float:
        inputs = prompts(config, sizes.streams, sizes.prompt)
        times = arrivals(engine, inputs, sizes.reply, matcher)
        return len(times) / times[-1]

    read = (layers + outline.lm_head.weight.numel()) * config.dtype.itemsize
    read += engine.runner.cache_bytes_per_token * (sizes.prompt + sizes.reply // 2)
    report("Decode", typical(decoding, sizes.rounds), "the memory's limit", bandwidth / read, 0.75)
    width = outline.model.layers[0].self_attn.q_proj.out_features
    operations = 2 * layers + 2 * width * sizes.long_prompt * config.num_hidden_layers  # a token
    report("Prefill", typical(prefill, sizes.rounds), "the products' peak", peak / operations, 0.6)
    free = typical(streams, sizes.rounds)
    if peer:
        report("Streams", free, f"transformers' {peer:.0f}", peer, 2)
    else:
        print(f"Streams: {free:.0f} tokens/s")
    if not find_spec("xgrammar"):
        print("With a schema: not measured, since xgrammar is not installed")
    else:
        matcher = schema_matchers(config.vocab_size)
        bound = typical(lambda: streams(matcher), sizes.rounds)
        report("With a schema", bound, "the free rate", free, 0.9)


def main(folder: str | None = None) -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    with tempfile.TemporaryDirectory() as scratch:
        transformers.LlamaConfig(**LLAMA_3_8B).save_pretrained(scratch)
        run(folder or scratch, Gpu(torch.device("cuda")), Sizes())


if __name__ == "__main__":
    main(*sys.argv[1:])
