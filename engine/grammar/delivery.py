"""Which compiled grammars a worker holds."""

from collections.abc import Callable

from msgspec import Struct

from tokenlane.engine.messages import ForgetGrammar, Grammar

_MOST_BYTES = 128 << 20


class HeldGrammars:
    def __init__(self, send: Callable[[Struct], None]) -> None:
        self._send = send
        self._sizes: dict[bytes, int] = {}  # the least recently used first
        self._total = 0

    def to_send(self, grammar: Grammar) -> Grammar:
        """The result must be the next thing sent."""
        if size := self._sizes.pop(grammar.key, 0):
            self._sizes[grammar.key] = size
            return Grammar(grammar.key, b"")
        self._total += (size := len(grammar.serialized))
        while self._sizes and self._total > _MOST_BYTES:
            self._total -= self._sizes.pop(oldest := next(iter(self._sizes)))
            self._send(ForgetGrammar(oldest))
        self._sizes[grammar.key] = size
        return grammar
