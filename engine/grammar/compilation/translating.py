"""The fork server that translates grammars for a remote engine. It ends when its socket closes."""

import sys

from tokenlane.engine.grammar.compilation.fork_server import main
from tokenlane.engine.grammar.compilation.gbnf import to_gbnf

if __name__ == "__main__":
    main(lambda job, tag, compiled: to_gbnf(tag) if sys.argv[1] == "gbnf" else tag)
