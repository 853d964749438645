"""Following a sequence through its grammar."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import torch
import xgrammar

from tokenlane.engine.grammar.compilation.lowering import compile_tag
from tokenlane.engine.local.messages import Grammar, GrammarVocabulary

# Two tokens that the model does not have. Where a grammar allows the first but not the second, it
# is inside a quoted string.
_PROBES = (b"<|zq|>", b"\x01")
# Masks are filled in the model's loop, so a grammar that stays this slow holds everyone up.
_SLOW_SECONDS, _MOST_SLOW_MASKS = 0.25, 4
_MASKS_PER_THREAD = 8  # xgrammar starts its threads anew for each batch.
_MOST_THREADS = 8
_MOST_FORCED_CHOICES = 16  # Forced text allows only the few tokens that begin it.
# For each byte of a mask, the highest logits that its eight tokens may have.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(
    np.float32
)


def mask_words(vocabulary_size: int) -> int:
    """The width of a bitmask, in 32-bit words."""
    return -(-(vocabulary_size + len(_PROBES)) // 32)


class Grammars:
    """The compiled grammars that the server has sent to this worker."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self.threads = ThreadPoolExecutor(_MOST_THREADS)  # xgrammar compiles without the GIL.
        self.tokenizer = xgrammar.TokenizerInfo(
            [*vocabulary.tokens, *_PROBES], stop_token_ids=vocabulary.end_ids or None
        )
        self._known: dict[bytes, Future[xgrammar.CompiledGrammar]] = {}  # The server bounds these.
        control = np.zeros(32 * mask_words(len(vocabulary.tokens)), bool)
        control[vocabulary.control_ids] = True
        words = np.packbits(control, bitorder="little").view(np.uint32)
        # Which words of a mask have control tokens, and at which bits.
        self._control_bits = np.flatnonzero(words), words[words != 0]

    def forget(self, key: bytes) -> None:
        del self._known[key]

    def load(self, grammar: Grammar) -> Future[xgrammar.CompiledGrammar]:
        """In a thread. A fork of ours has compiled it within the limits, so this ends too."""
        if grammar.key not in self._known:
            self._known[grammar.key] = self.threads.submit(self._read, grammar)
        return self._known[grammar.key]

    def matcher(self, grammar: Grammar, stop_token_ids: Collection[int]) -> "Matcher":
        """Waits until the grammar is loaded."""
        return self.follow(self.load(grammar).result(), stop_token_ids, ())

    def follow(
        self, compiled: xgrammar.CompiledGrammar, stop_ids: Collection[int], tokens: Sequence[int]
    ) -> "Matcher":
        """A matcher that has accepted these tokens."""
        matcher = Matcher(compiled, self.vocabulary, self._control_bits, stop_ids)
        for token_id in tokens:
            matcher.accept(token_id)
        return matcher

    def _read(self, grammar: Grammar) -> xgrammar.CompiledGrammar:
        if grammar.lazy:
            return compile_tag(grammar.serialized.decode(), self.tokenizer, lazy=True)
        return xgrammar.CompiledGrammar.deserialize_json(
            grammar.serialized.decode(), self.tokenizer
        )


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(
        self,
        compiled: xgrammar.CompiledGrammar,
        vocabulary: GrammarVocabulary,
        control_bits: tuple[np.ndarray, np.ndarray],
        stop_token_ids: Collection[int],
    ) -> None:
        self.stop_token_ids = frozenset({*vocabulary.end_ids, *stop_token_ids})
        self._has_own_stops = not self.stop_token_ids.issubset(vocabulary.end_ids)
        self._matcher = xgrammar.GrammarMatcher(
            compiled, override_stop_tokens=sorted(self.stop_token_ids) or None
        )
        self._size = len(vocabulary.tokens)
        self._spellings = vocabulary.tokens
        # For the next token, for looking further ahead, and for trials.
        self._bitmask = xgrammar.allocate_token_bitmask(3, self._size + len(_PROBES))
        self._words, self._words_ahead, self._words_tried = self._bitmask.numpy().view(np.uint32)
        self._filled = False
        self._control_words, self._control_bits = control_bits
        self._control_ids = vocabulary.control_ids
        self._slow_masks = 0
        self.fault = ""  # why it allows nothing any more

    def mask(self, logits: torch.Tensor) -> None:
        """Sets the logits of the tokens that cannot come next to minus infinity."""
        self._fill()
        words = self._words[None].copy()
        self._bar_control_tokens(words)
        # Several times faster on the CPU than xgrammar's own kernel.
        ceilings = _CEILINGS.take(words.view(np.uint8), axis=0).ravel()[: self._size]
        torch.minimum(logits, torch.from_numpy(ceilings).to(logits.device), out=logits)

    @staticmethod
    def fill_masks(
        matchers: Sequence["Matcher"], drafts: Sequence[Sequence[int]], masks: torch.Tensor
    ) -> None:
        """Into int32 [rows, words]: for each matcher's next token, then after each draft token.

        The rows after a draft token that the grammar refuses, or that ends it, mean nothing.
        """
        words = masks.numpy().view(np.uint32)
        rows = list(accumulate((1 + len(draft) for draft in drafts[:-1]), initial=0))
        Matcher._fill_together(matchers, masks, rows)
        for matcher, row in zip(matchers, rows, strict=True):
            matcher._words[:], matcher._filled = words[row], True  # for `forced_tokens`
        level, depth = [x for x in zip(matchers, drafts, rows, strict=True) if x[1]], 0
        accepted: list[Matcher] = []
        try:
            while level := [
                (matcher, draft, row + 1)
                for matcher, draft, row in level
                if depth < len(draft) and matcher._follows(draft[depth], words[row])
            ]:
                moved, depth = [each[0] for each in level], depth + 1
                accepted += moved
                Matcher._fill_together(moved, masks, [each[2] for each in level])
        finally:
            for matcher, count in Counter(accepted).items():
                matcher._roll_back(count, matcher._words)
        matchers[0]._bar_control_tokens(words)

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
            self._fill_row(self._bitmask, 1)
            words = self._words_ahead
        if tokens:
            self._roll_back(len(tokens), self._words)
        return tokens

    def dead_end(self) -> str:
        """Why it allows no token now. Empty if it allows some."""
        self._fill()
        stopped = "its constraint can go on only with tokens that are in `stop_token_ids`"
        if self.fault or self._words.any():
            return self.fault
        return stopped if self._has_own_stops else "its constraint allows no token here"

    def _roll_back(self, count: int, words: np.ndarray) -> None:
        """To where the mask was `words`.

        xgrammar ends a spent token budget only for the token that follows the filling of a mask.
        A spent budget leaves few choices, so no other mask need be filled again.
        """
        self._matcher.rollback(count)
        if _few(words):
            self._matcher.fill_next_token_bitmask(self._bitmask, 2)

    def _keep_markers_whole(self, words: np.ndarray) -> None:
        """If a marker must come next, bars its pieces. A model knows it only as one token."""
        if not (words[self._control_words] & self._control_bits).any():
            return
        allowed = _few(words)
        markers = [self._spellings[token] for token in allowed if token in self._control_ids]
        pieces = [token for token in allowed if token not in self._control_ids]

        def begin_markers(tokens: list[int], before: bytes = b"") -> bool:
            texts = [self._spellings[x] if x < self._size else b"" for x in tokens]
            return bool(texts) and all(
                text and any(m.startswith((before + text)[: len(m)]) for m in markers)
                for text in texts
            )

        if not (markers and begin_markers(pieces)):
            return
        for piece in pieces:  # It may begin other text too.
            if piece in self.stop_token_ids or not self._matcher.accept_token(piece):
                return
            self._matcher.fill_next_token_bitmask(self._bitmask, 2)
            following = _few(self._words_tried)
            self._roll_back(1, words)
            if not begin_markers(following, self._spellings[piece]):
                return
        for piece in pieces:
            words[piece // 32] &= ~np.uint32(1 << piece % 32)

    def _longest_forced(self, words: np.ndarray) -> int | None:
        if not (allowed := _few(words)):
            return None
        if allowed[-1] >= self._size or not self.stop_token_ids.isdisjoint(allowed):
            return None
        longest = max(allowed, key=lambda token: len(self._spellings[token]))
        text = self._spellings[longest]
        return longest if all(text.startswith(self._spellings[t]) for t in allowed) else None

    def _fill(self) -> None:
        if not self._filled:
            self._fill_row(self._bitmask, 0)
            self._filled = True

    def _fill_row(self, masks: torch.Tensor, row: int) -> None:
        started = time.thread_time()
        self._matcher.fill_next_token_bitmask(masks, row)
        self._slow_masks += time.thread_time() - started > _SLOW_SECONDS
        if self._slow_masks >= _MOST_SLOW_MASKS:
            self.fault = "its grammar is too ambiguous to follow at speed"
            masks[row] = 0
        self._keep_markers_whole(masks.numpy().view(np.uint32)[row])

    @staticmethod
    def _fill_together(matchers: Sequence["Matcher"], masks: torch.Tensor, rows: list[int]) -> None:
        threads = min(
            max(len(rows) // _MASKS_PER_THREAD, 1), torch.get_num_threads(), _MOST_THREADS
        )
        started = time.perf_counter()
        xgrammar.BatchGrammarMatcher(threads).batch_fill_next_token_bitmask(
            [matcher._matcher for matcher in matchers], masks, rows
        )
        slow = time.perf_counter() - started > _SLOW_SECONDS
        words = masks.numpy().view(np.uint32)
        for matcher, row in zip(matchers, rows, strict=True):
            if slow or matcher.fault:  # Only one by one does it show whose fault that is.
                matcher._fill_row(masks, row)
            else:
                matcher._keep_markers_whole(words[row])

    def _follows(self, token: int, words: np.ndarray) -> bool:
        """Moves past a draft token, if these words allow it and it ends nothing."""
        allowed = int(words[token // 32]) >> token % 32 & 1 and token not in self.stop_token_ids
        return bool(allowed and self._matcher.accept_token(token))

    def _bar_control_tokens(self, words: np.ndarray) -> None:
        """In those rows of [rows, words] that are inside a quoted string."""
        text, control = (words[:, x // 32] >> x % 32 & 1 for x in (self._size, self._size + 1))
        words[:, self._control_words] &= ~(self._control_bits * (text > control)[:, None])


def _few(words: np.ndarray) -> list[int]:
    """The tokens that a mask allows. Empty if they are many."""
    if np.count_nonzero(words) > _MOST_FORCED_CHOICES:
        return []
    places = np.flatnonzero(words).tolist()
    return [index * 32 + bit for index in places for bit in _set_bits(int(words[index]))]


def _set_bits(word: int) -> Iterator[int]:
    while word:
        yield (word & -word).bit_length() - 1
        word &= word - 1
