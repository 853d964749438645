"""Runs the workloads against Tokenlane and its peers, in alternating rounds.

    python benchmarks/compare.py http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080

Each server must hold one model. Ratios are above 1 where Tokenlane is ahead. Leave
`describe_schema` out of Tokenlane's chain, or its prompts for `json8` are longer than its peers':

    --set 'input.chat=[normalize_text, adapt_history, chat_template, tokenize]'
"""

import argparse
import asyncio
import json
import random
import sys
from urllib.request import urlopen

from limits import measure_limits
from loadgen import WARM_UP, WORKLOADS, Client, Json, Round, ServerError, run_round, summarize

# What each workload is judged by. Times are in ms, and less is better.
FIGURES = {
    "single": ["out_tok_s"],
    "batch16": ["out_tok_s", "itl_p99_ms"],
    "prefill": ["prompt_tok_s"],
    "agent": ["ttft_p50_ms"],
    "json8": ["out_tok_s"],
    "edit": ["out_tok_s"],
}


def connect(url: str, extra: Json) -> Client:
    base = url.rstrip("/").removesuffix("/v1")
    with urlopen(f"{base}/v1/models", timeout=10) as response:
        model = json.load(response)["data"][0]["id"]
    usage = {"include_usage": True}
    defaults = {"model": model, "temperature": 0, "stream": True, "stream_options": usage}
    return Client(f"{base}/v1/chat/completions", defaults | extra, {"ignore_eos": True})


async def compare(clients: dict[str, Client], workloads: list[str], repeats: int) -> None:
    for client in clients.values():
        await run_round(client, random.Random(), WARM_UP)
    print(f"| Workload | Figure | {' | '.join(clients)} |\n{'|---' * (2 + len(clients))}|")
    for name in workloads:
        rounds: dict[str, list[Round]] = {label: [] for label in clients}
        for _ in range(repeats):
            seed = random.random()  # The same prompts for all, and new to every cache.
            for label, client in clients.items():
                round_ = run_round(client, random.Random(seed), WORKLOADS[name])
                rounds[label].append(await asyncio.wait_for(round_, 900))
        summaries = [summarize(WORKLOADS[name], each) for each in rounds.values()]
        for figure in FIGURES[name]:
            ours, *theirs = (summary[figure] for summary in summaries)
            ratios = [other / ours if figure.endswith("_ms") else ours / other for other in theirs]
            cells = [f"{other} ({ratio:.2f}×)" for other, ratio in zip(theirs, ratios, strict=True)]
            print(f"| {' | '.join([name, figure, str(ours), *cells])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("url", help="Tokenlane's address")
    parser.add_argument("peers", nargs="*", metavar="[LABEL=]URL")
    parser.add_argument("--workloads", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--repeats", type=int, default=5, help="rounds per workload and server")
    parser.add_argument("--extra", type=json.loads, default={}, help="JSON added to each request")
    parser.add_argument("--peer-extra", type=json.loads, default={}, help="and to the peers' only")
    options = parser.parse_args()
    try:
        clients = {"Tokenlane": connect(options.url, options.extra)}
        for peer in options.peers:
            label, _, url = peer.rpartition("=")
            clients[label or url] = connect(url, options.extra | options.peer_extra)
        print(f"Before: {measure_limits()}", flush=True)
        asyncio.run(compare(clients, options.workloads, options.repeats))
        print(f"After: {measure_limits()}")
    except (ServerError, OSError) as error:
        sys.exit(f"compare: {error}")


if __name__ == "__main__":
    main()
