"""What the GPU's benchmarks share: the model's shape, the prompts and the schema."""

import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

from tokenlane.engine.grammar.compilation.lowering import compile_grammar
from tokenlane.engine.grammar.worker.matching import Grammars
from tokenlane.engine.local.messages import Grammar, GrammarVocabulary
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
USUAL_SAMPLING = {"temperature": 0.6, "top_p": 0.9}  # Llama 3's own defaults


@dataclass(frozen=True)
class Sizes:
    streams: int = 64
    many_streams: int = 256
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


def schema_matchers(vocabulary_size: int) -> Callable[[], Any]:
    """Over a made-up vocabulary: an end token, the characters, words and punctuation."""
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
