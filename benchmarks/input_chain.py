"""The chat chain against transformers' `apply_chat_template(tokenize=True)`, on an agent's history.

python benchmarks/input_chain.py HuggingFaceTB/SmolLM3-3B [--words 20 100 400]
"""

import argparse
import json
import random
import statistics
import time

import msgspec
from loadgen import WORDS
from transformers import AutoTokenizer

from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.deployment import ModelConfig
from tokenlane.model_files import load_model_info
from tokenlane.wiring import build_model


def agent_request(rng: random.Random, words: int, messages: int = 100, tools: int = 20) -> dict:
    def text(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count))

    def tool(index: int) -> dict:
        fields = {
            name: {"type": "string", "description": text(12)} for name in rng.sample(WORDS, 4)
        }
        schema = {"type": "object", "properties": fields, "required": list(fields)[:2]}
        function = {"name": f"tool_{index}", "description": text(30), "parameters": schema}
        return {"type": "function", "function": function}

    history = [{"role": "system", "content": text(words)}]
    while len(history) < messages:
        function = {"name": "tool_0", "arguments": json.dumps({"query": text(8)})}
        call = {"id": f"call{len(history):05}", "type": "function", "function": function}
        history += [
            {"role": "user", "content": text(words)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text(2 * words)},
            {"role": "assistant", "content": text(words)},
        ]
    history.append({"role": "user", "content": text(words)})
    return {"messages": history, "tools": [tool(index) for index in range(tools)]}


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chat-template", type=argparse.FileType())
    parser.add_argument("--words", type=int, nargs="+", default=[20, 100, 400], help="a message")
    options = parser.parse_args()
    info, peer = load_model_info(options.model), AutoTokenizer.from_pretrained(options.model)
    peer.model_max_length = 1 << 30
    if options.chat_template:
        info.chat_templates["default"] = peer.chat_template = options.chat_template.read()
    model = build_model(ModelConfig(source=options.model), info)
    print("| Tokens | Turn | Tokenlane, ms | transformers, ms | Ratio |\n|---|---|---|---|---|")
    for words in options.words:
        times = {"first": [], "next": []}
        for seed in range(30):
            body = agent_request(random.Random(f"{words} {seed}"), words)
            for turn, end in (("first", -4), ("next", None)):
                sent = msgspec.json.encode(body | {"messages": body["messages"][:end]})
                _, request = read_chat(msgspec.json.decode(sent))
                fields = msgspec.json.decode(sent)
                ours = timed(model.prepare, request)
                theirs = timed(
                    peer.apply_chat_template,
                    fields["messages"],
                    tools=fields["tools"],
                    add_generation_prompt=True,
                )
                times[turn].append((ours, theirs))
        for turn, pairs in times.items():
            ours, theirs = (statistics.median(column) * 1e3 for column in zip(*pairs, strict=True))
            tokens = len(request.token_ids)
            print(f"| {tokens} | {turn} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}× |")


if __name__ == "__main__":
    main()
