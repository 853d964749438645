"""The process that translates grammars for a remote engine. It ends when its socket closes."""

import gc
import socket
import sys
from functools import partial

import msgspec
import xgrammar

from tokenlane.engine.grammar.forge import run_forge
from tokenlane.engine.grammar.lowering import lower_grammar
from tokenlane.engine.grammar.matching import Grammars
from tokenlane.engine.local.messages import CompileJob, GrammarVocabulary
from tokenlane.engine.remote.gbnf import to_gbnf


def _translate(notation: str, vocab_size: int, job: CompileJob, _: xgrammar.CompiledGrammar) -> str:
    tag = lower_grammar(job.grammar, vocab_size, compact_json=job.compact_json)
    return to_gbnf(tag) if notation == "gbnf" else tag


def main() -> None:
    notation, descriptor = sys.argv[1:]
    if not (given := sys.stdin.buffer.read()):  # The server has gone.
        return
    tokenizer = Grammars(msgspec.msgpack.decode(given, type=GrammarVocabulary)).tokenizer
    gc.freeze()  # Or a collection in a child would copy every page.
    print("ready", flush=True)
    export = partial(_translate, notation, tokenizer.vocab_size)
    run_forge(socket.socket(fileno=int(descriptor)), tokenizer, export)


if __name__ == "__main__":
    main()
