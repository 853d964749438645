"""10,000 mixed requests from 200 clients. A tenth hang up, and a tenth are malformed.

    python benchmarks/soak.py [REQUESTS]

The engine is real, on a tiny model made here whose next token is its last. So every reply must
repeat the word that its own request ends with, or the text that its own grammar forces.
"""

import asyncio
import json
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import torch
import uvloop
from loadgen import WORDS
from servers import mebibytes, serving
from transformers import LlamaConfig, LlamaForCausalLM

from tokenlane.model_files import load_model_info

CLIENTS = 200
MALFORMED = [
    b"{",
    b"[]",
    b'{"messages": 3}',
    b"[" * 9999,
    b'{"prompt": [-1]}',
    b'{"n": 999}',
    b"\xff",
]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}"


def make_model(folder: Path) -> list[str]:
    """Returns words that are one token each."""
    info = load_model_info("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(info.folder / name, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=info.vocab_size, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    model = LlamaForCausalLM(config)
    with torch.no_grad():  # Large and of one length, so that a token is most like itself.
        weight = model.model.embed_tokens.weight
        weight.copy_(torch.nn.functional.normalize(weight) * 8)
    model.bfloat16().save_pretrained(folder)
    return [token[1:] for token in info.tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{5,}", token)]


async def ask(session: aiohttp.ClientSession, url: str, rng: random.Random, word: str) -> str:
    route = rng.choice(["chat/completions", "completions", "responses"])
    kind = rng.choices(["hung up", "malformed", "answered"], [1, 1, 8])[0]
    if kind == "malformed":
        async with session.post(f"{url}/v1/{route}", data=rng.choice(MALFORMED)) as response:
            assert response.status == 400 and (await response.json())["error"]["message"]
        return kind
    prompt = " ".join(
        [*WORDS[:32] * rng.randint(0, 3), *rng.choices(WORDS, k=rng.randint(1, 99)), word]
    )
    body = {
        "chat/completions": {
            "messages": [{"role": "user", "content": prompt}],
            "n": rng.randint(1, 2),
        },
        "completions": {"prompt": prompt},
        "responses": {"input": prompt},
    }[route]
    count, stream = 1500 if kind == "hung up" else rng.randint(1, 24), rng.random() < 0.5
    body |= {"max_tokens": count, "stream": stream, "temperature": rng.choice([0, 0.5])}
    expected = f" {word}" * count
    if kind == "answered" and rng.random() < 0.1:
        expected = f"choice {rng.randrange(20)}"
        body |= {"guided_choice": [expected], "max_tokens": 24}
    try:
        async with asyncio.timeout(rng.random() if kind == "hung up" else 120):
            async with session.post(f"{url}/v1/{route}", json=body) as response:
                text = await response.text()
    except TimeoutError:
        assert kind == "hung up", "a request got no answer"
        return kind
    assert response.status == 200, text
    texts = texts_of(re.findall(r"data: (\{.*)", text) if stream else [text])
    assert texts and all(each.strip() == expected.strip() for each in texts), (expected, text)
    return "answered"


def texts_of(documents: list[str]) -> list[str]:
    texts: dict[int, str] = {}
    for document in map(json.loads, documents):
        assert not document.get("error"), document
        for choice in document.get("choices", ()):
            piece = (choice.get("delta") or choice.get("message") or {}).get("content")
            index = choice["index"]
            texts[index] = texts.get(index, "") + (piece or choice.get("text", ""))
        for item in document.get("response", document).get("output", ()):
            texts[0] = item["content"][0]["text"]
    return list(texts.values())


async def soak(url: str, server: object, words: list[str], requests: int) -> None:
    family, numbers, outcomes = [server, *server.children()], iter(range(requests)), Counter()

    async def client() -> None:
        for number in numbers:
            outcomes.update(
                [await ask(session, url, random.Random(number), words[number % len(words)])]
            )
            if number % (requests // 10) == 0:
                print(
                    number, *(f"{mebibytes('VmRSS', each):.0f} MiB" for each in family), flush=True
                )

    began, connector = time.perf_counter(), aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector) as session:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await asyncio.sleep(1)
        metrics = await (await session.get(f"{url}/metrics")).text()
    print(f"{dict(outcomes)} in {time.perf_counter() - began:.0f} s")
    values = dict(re.findall(r"^tokenlane:(\w+)\{.*\} (\S+)$", metrics, re.MULTILINE))
    for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"):
        assert float(values[name]) == 0, name
    assert 'outcome="error"' not in metrics
    print(f"every KV block is back, after {values['num_preemptions_total']} preemptions")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = make_model(Path(folder))
        tokenize = {"tokenize": {"cache_memory": "2MiB"}}  # so that it fills early
        chains = {
            "chat": ["normalize_text", "chat_template", tokenize],
            "completion": ["raw_prompt", tokenize],
        }
        executor = {"kv_cache_memory": "512KiB", "threads": 1}
        with serving({"source": folder, "executor": executor, "input": chains}) as (
            address,
            process,
        ):
            uvloop.run(soak(address, process, vocabulary, int(next(iter(sys.argv[1:]), 10_000))))
