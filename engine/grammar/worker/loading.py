"""Gives sequences their matchers, without holding up the engine loop."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenlane.engine.local.messages import Grammar
from tokenlane.engine.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from tokenlane.engine.grammar.worker.matching import Grammars, Matcher

logger = logging.getLogger(__name__)


class MatcherLoader:
    """In threads, a grammar is loaded, and then a matcher follows what was generated so far."""

    def __init__(self, grammars: "Grammars") -> None:
        self._grammars = grammars
        self._loading: dict[Sequence, Future[Any]] = {}
        self._following: dict[Sequence, Future[Matcher]] = {}

    def begin(self, sequence: Sequence | None, grammar: Grammar) -> None:
        """Even if the sequence has ended, the server counts the grammar as held."""
        loading = self._grammars.load(grammar)
        if sequence:
            sequence.awaits_grammar, self._loading[sequence] = True, loading

    def finished(self) -> Iterator[tuple[Sequence, str]]:
        """Each has its matcher now, or else a fault."""
        for sequence in [each for each, loading in self._loading.items() if loading.done()]:
            loaded = self._loading.pop(sequence)
            if sequence.generated:
                following = self._grammars.threads.submit(self._follow, sequence, loaded)
                self._following[sequence] = following
            else:
                yield from self._finish(sequence, partial(self._follow, sequence, loaded))
        for sequence in [each for each, following in self._following.items() if following.done()]:
            yield from self._finish(sequence, self._following.pop(sequence).result)

    def _follow(self, sequence: Sequence, loaded: Future[Any]) -> "Matcher":
        request = sequence.request
        generated = sequence.tokens[len(request.token_ids) :]
        return self._grammars.follow(loaded.result(), request.stop_token_ids, generated)

    @staticmethod
    def _finish(
        sequence: Sequence, matcher: "Callable[[], Matcher]"
    ) -> Iterator[tuple[Sequence, str]]:
        if sequence.ended:
            return
        try:
            sequence.matcher, fault = matcher(), ""
        except Exception as error:
            logger.error("A grammar could not be loaded", exc_info=error)
            fault = "its grammar could not be loaded"
        yield sequence, fault
