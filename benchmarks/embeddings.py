"""Bulk embedding over HTTP against sentence-transformers in this process, in alternating rounds.

    python benchmarks/embeddings.py http://127.0.0.1:8000 sentence-transformers/all-MiniLM-L6-v2

It needs the sentence-transformers package, and a server that holds only that model.
"""

import random
import statistics
import sys
import time

import numpy as np
import openai
from loadgen import WORDS
from sentence_transformers import SentenceTransformer

TEXTS, ROUNDS = 512, 5


def main(url: str, model: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    peer = SentenceTransformer(model, device="cpu")
    rng, ratios, errors = random.Random(0), [], []
    for _ in range(ROUNDS):
        texts = [" ".join(rng.choices(WORDS, k=rng.randint(4, 120))) for _ in range(TEXTS)]
        start = time.perf_counter()
        ours = [item.embedding for item in client.embeddings.create(model=model, input=texts).data]
        middle = time.perf_counter()
        theirs = peer.encode(texts)
        ratios.append((time.perf_counter() - middle) / (middle - start))
        errors.append(np.abs(np.array(ours) - theirs).max())
    print(
        f"throughput {statistics.median(ratios):.2f}× the peer's; largest error {max(errors):.1e}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
