"""Sends real JSON Schemas to a running server, and checks its replies with jsonschema.

    python benchmarks/schemas.py http://127.0.0.1:8000 FOLDER... [--sample 300]

Each FOLDER holds one schema per .json file, as JSONSchemaBench's do. The run ends by comparing
constrained with unconstrained decoding speed.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import jsonschema
from loadgen import SCHEMA
from referencing import Registry

OUTCOMES = ("valid", "invalid", "length", "422", "refused")
PEOPLE = {"type": "array", "items": SCHEMA, "minItems": 50}


def ask(client: httpx.Client, schema: Any, **fields: Any) -> httpx.Response:
    messages = [{"role": "user", "content": "Write a short example as one line of JSON."}]
    wanted = {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}}
    body = {"messages": messages, "temperature": 0, **fields}
    return client.post(
        "/v1/chat/completions",
        json=body | ({"response_format": wanted} if schema is not None else {}),
    )


def outcome(client: httpx.Client, file: Path, max_tokens: int) -> str:
    schema = json.loads(file.read_bytes())
    response = ask(client, schema, max_tokens=max_tokens)
    if response.status_code in (400, 422):
        print(f"{file.name}: {response.json()['error']['message'][:200]}", flush=True)
        return "refused" if response.status_code == 400 else "422"
    (choice,) = response.raise_for_status().json()["choices"]
    if choice["finish_reason"] == "length":
        return "length"
    validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
    return "valid" if validator.is_valid(json.loads(choice["message"]["content"])) else "invalid"


def speed_ratio(client: httpx.Client, streams: int) -> float:
    def seconds(schema: Any) -> float:
        start = time.perf_counter()
        reply = ask(
            client, schema, max_tokens=128, n=streams, ignore_eos=True, temperature=1
        ).json()
        return (time.perf_counter() - start) / reply["usage"]["completion_tokens"]

    seconds(PEOPLE)  # It is compiled now.
    return statistics.median(seconds(None) / seconds(PEOPLE) for _ in range(7))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--sample", type=int, default=300, help="schemas from each folder")
    parser.add_argument("--max-tokens", type=int, default=200)
    options = parser.parse_args()
    rows = []
    with httpx.Client(base_url=options.url, timeout=600) as client, ThreadPoolExecutor(16) as pool:
        for folder in options.folders:
            files = sorted(folder.glob("*.json"))
            files = random.Random(0).sample(files, min(options.sample, len(files)))
            counts = Counter(
                pool.map(lambda file: outcome(client, file, options.max_tokens), files)
            )
            rows.append([folder.name, len(files), *(counts[name] for name in OUTCOMES)])
        for row in [["Folder", "Schemas", *OUTCOMES], ["---"] * 7, *rows]:
            print(f"| {' | '.join(map(str, row))} |")
        for streams in (1, 8):
            print(
                f"constrained / free speed, {streams} at once: {speed_ratio(client, streams):.2f}"
            )


if __name__ == "__main__":
    main()
