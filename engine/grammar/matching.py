"""Following a sequence through its grammar."""

import time
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest

import numpy as np
import torch
import xgrammar

from tokenlane.engine.local.messages import Grammar, GrammarVocabulary

# Two tokens that the model does not have. Where a grammar allows the first but not the second, it
# is inside a quoted string.
_PROBES = (b"<|zq|>", b"\x01")
# Masks are filled in the model's loop, so a grammar that stays this slow holds everyone up.
_SLOW_SECONDS, _MOST_SLOW_MASKS = 0.25, 4
_MOST_FORCED_CHOICES = 16  # Forced text allows only the few tokens that begin it.
# For each byte of a mask, the highest logits that its eight tokens may have.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(
    np.float32
)


class Grammars:
    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokenizer = xgrammar.TokenizerInfo(
            [*vocabulary.tokens, *_PROBES], stop_token_ids=vocabulary.end_ids or None
        )
        self._known: dict[bytes, xgrammar.CompiledGrammar] = {}  # The server bounds these.

    def forget(self, key: bytes) -> None:
        del self._known[key]

    def matcher(self, grammar: Grammar, stop_token_ids: Collection[int]) -> "Matcher":
        if (compiled := self._known.get(grammar.key)) is None:
            compiled = xgrammar.CompiledGrammar.deserialize_json(
                grammar.serialized.decode(), self.tokenizer
            )
            self._known[grammar.key] = compiled
        return Matcher(compiled, self._vocabulary, stop_token_ids)


class Matcher:
    def __init__(
        self,
        compiled: xgrammar.CompiledGrammar,
        vocabulary: GrammarVocabulary,
        stop_token_ids: Collection[int],
    ) -> None:
        self.stop_token_ids = frozenset({*vocabulary.end_ids, *stop_token_ids})
        self._matcher = xgrammar.GrammarMatcher(
            compiled, override_stop_tokens=sorted(self.stop_token_ids) or None
        )
        self._size = len(vocabulary.tokens)
        self._spellings = vocabulary.tokens
        # The first row is for the next token, and the second for looking further ahead.
        self._bitmask = xgrammar.allocate_token_bitmask(2, self._size + len(_PROBES))
        self._words, self._words_ahead = self._bitmask.numpy().view(np.uint32)
        self._filled = False
        self._control_ids = vocabulary.control_ids
        self._slow_masks = 0
        self.fault = ""  # why it allows nothing any more

    def mask(self, logits: torch.Tensor) -> None:
        """Sets the logits of the tokens that cannot come next to minus infinity."""
        self._fill()
        # Several times faster on the CPU than xgrammar's own kernel.
        ceilings = _CEILINGS.take(self._words.view(np.uint8), axis=0).ravel()[: self._size]
        np.minimum(values := logits.numpy(), ceilings, out=values)
        if self._bars_control_tokens():
            logits[self._control_ids] = -torch.inf

    def bitmasks(self, draft: Sequence[int]) -> np.ndarray:
        """[1 + len(draft), bytes]: a bit for each token that may come next, and after each guess.

        The rows after a guess that the grammar refuses, or that ends it, allow nothing.
        """
        masks, accepted = np.zeros((1 + len(draft), self._words.nbytes), np.uint8), 0
        for mask, guess in zip_longest(masks, draft):
            self._fill()
            mask[:] = self._words.view(np.uint8)
            if self._bars_control_tokens():
                places, bits = np.divmod(self._control_ids, 8)
                np.bitwise_and.at(mask, places, ~(1 << bits).astype(np.uint8))
            if guess is None or guess in self.stop_token_ids or not self._allows(guess):
                break
            self.accept(guess)
            accepted += 1
        if accepted:
            self._matcher.rollback(accepted)
            self._filled = False
        return masks

    def accept(self, token_id: int) -> bool:
        """Whether that ended it."""
        self._filled = False
        if not self._matcher.accept_token(token_id):
            raise RuntimeError("the grammar refuses a token that its mask allowed")
        return bool(self._matcher.is_terminated())

    def forced_tokens(self, most: int) -> list[int]:
        """The text that must come next, in the longest tokens that spell it.

        xgrammar's own search for that text has no limit, and a grammar may force text for ever.
        """
        self._fill()
        tokens: list[int] = []
        words = self._words
        while len(tokens) < most and (token := self._longest_forced(words)) is not None:
            if not self._matcher.accept_token(token):
                break
            tokens.append(token)
            self._fill_row(1)
            words = self._words_ahead
        if tokens:
            self._matcher.rollback(len(tokens))
        return tokens

    def _longest_forced(self, words: np.ndarray) -> int | None:
        if not 0 < np.count_nonzero(words) <= _MOST_FORCED_CHOICES:
            return None
        allowed = [
            index * 32 + bit
            for index in np.flatnonzero(words).tolist()
            for bit in _set_bits(int(words[index]))
        ]
        if allowed[-1] >= self._size or not self.stop_token_ids.isdisjoint(allowed):
            return None
        longest = max(allowed, key=lambda token: len(self._spellings[token]))
        text = self._spellings[longest]
        return longest if all(text.startswith(self._spellings[t]) for t in allowed) else None

    def _fill(self) -> None:
        if self._filled:
            return
        self._fill_row(0)
        self._filled = True
        if self._slow_masks >= _MOST_SLOW_MASKS:
            self.fault = "its grammar is too ambiguous to follow at speed"
            self._words[:] = 0

    def _fill_row(self, row: int) -> None:
        started = time.thread_time()
        self._matcher.fill_next_token_bitmask(self._bitmask, row)
        self._slow_masks += time.thread_time() - started > _SLOW_SECONDS

    def _bars_control_tokens(self) -> bool:
        quoted = self._allows(self._size) and not self._allows(self._size + 1)
        return quoted and bool(self._control_ids)

    def _allows(self, token_id: int) -> bool:
        return bool(int(self._words[token_id // 32]) >> token_id % 32 & 1)


def _set_bits(word: int) -> Iterator[int]:
    while word:
        yield (word & -word).bit_length() - 1
        word &= word - 1
