"""Which compiled grammars a worker holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from tokenlane.engine.local.messages import ForgetGrammar, Grammar

_MOST_BYTES = 128 << 20
_LAZY_BYTES = 2 << 20  # about what the masks of one come to


class HeldGrammars:
    """Has the worker forget the least recently used, so that none is sent twice in a row."""

    def __init__(self, send: Callable[[Struct], None]) -> None:
        self._send = send
        self._sizes: dict[bytes, int] = {}  # the least recently used first
        self._total = 0

    @contextmanager
    def sending(self, grammar: Grammar | None) -> Iterator[Grammar | None]:
        """Gives what must be sent for it. It counts as held only once that has been."""
        if grammar is None:
            yield None
            return
        yield Grammar(grammar.key, b"", grammar.lazy) if grammar.key in self._sizes else grammar
        size = len(grammar.serialized) + grammar.lazy * _LAZY_BYTES
        self._total += size - self._sizes.pop(grammar.key, 0)
        while self._sizes and self._total > _MOST_BYTES:
            self._total -= self._sizes.pop(oldest := next(iter(self._sizes)))
            self._send(ForgetGrammar(oldest))
        self._sizes[grammar.key] = size
