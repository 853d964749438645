"""What narrow activations cost: the mean KL divergence from an fp32 run of the same weights.

    python benchmarks/accuracy.py MODEL TEXT_FILE [--llama http://127.0.0.1:8080]

A `llama-server` must hold the same GGUF file. It reports only its likeliest tokens, so then both
sides are judged on those, with all the others counted as one.
"""

import argparse
import json
from pathlib import Path
from urllib.request import Request, urlopen

import torch

from tokenlane.engine.local.messages import Load, LocalOptions
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.worker.loader import load_engine
from tokenlane.model_files import ModelInfo, load_model_info

PASSAGE, REPORTED = 128, 200


@torch.inference_mode()
def our_probabilities(info: ModelInfo, passages: list[list[int]], **options: str) -> torch.Tensor:
    settings = LocalOptions(device="cpu", kv_cache_memory="256MiB", **options)
    load = Load(
        source=info.source, folder=str(info.folder), context_length=PASSAGE, options=settings
    )
    runner, blocks = load_engine(load)[0].runner, range(blocks_for(PASSAGE))
    chunks = (Chunk(0, ids, 0, PASSAGE, blocks, PASSAGE) for ids in passages)
    return torch.cat([runner.forward([chunk]).double().softmax(-1) for chunk in chunks])


def llama_probabilities(url: str, passages: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids that it reports after each token, and their probabilities."""
    reports = []
    for prompt in (ids[: end + 1] for ids in passages for end in range(PASSAGE)):
        body = {"prompt": prompt, "n_predict": 1, "n_probs": REPORTED, "id_slot": 0}
        request = Request(f"{url}/completion", json.dumps(body).encode())
        with urlopen(request, timeout=600) as response:
            reports.append(json.load(response)["completion_probabilities"][0]["top_logprobs"])
    ids, logprobs = (
        torch.tensor([[x[key] for x in row] for row in reports]) for key in ("id", "logprob")
    )
    return ids, logprobs.double().exp()


def divergence(exact: torch.Tensor, found: torch.Tensor) -> float:
    p, q = (torch.cat((x, 1 - x.sum(1, keepdim=True)), 1).clamp(min=1e-7) for x in (exact, found))
    return (p * (p / q).log()).sum(1).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--llama", metavar="URL")
    parser.add_argument("--passages", type=int, default=8, help=f"of {PASSAGE} tokens each")
    parser.add_argument("--weights", default="exact", help="as in the executor's options")
    arguments = parser.parse_args()
    info = load_model_info(arguments.model)
    ids = info.tokenizer.encode(" ".join(arguments.text.read_text().split())).ids
    passages = [
        ids[n * PASSAGE :][:PASSAGE] for n in range(min(arguments.passages, len(ids) // PASSAGE))
    ]
    exact = our_probabilities(info, passages, kernels="torch")
    ours = our_probabilities(info, passages, weights=arguments.weights)
    if not arguments.llama:
        print(f"Tokenlane: {(exact * (exact / ours).log()).sum(1).mean():.5f}")
        return
    reported, theirs = llama_probabilities(arguments.llama, passages)
    exact, ours = exact.gather(1, reported), ours.gather(1, reported)
    print(f"Tokenlane: {divergence(exact, ours):.5f}; llama.cpp: {divergence(exact, theirs):.5f}")


if __name__ == "__main__":
    main()
