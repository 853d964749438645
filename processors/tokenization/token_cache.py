"""Remembers the ids of a conversation's turns, so that a history is not encoded again."""

import re
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise

from tokenizers import Tokenizer

from tokenlane.pipeline.prompt import Span
from tokenlane.processors.text.matching import any_of

Piece = tuple[Span, ...]

_ENTRY_BYTES = 400
_TOKEN_BYTES = 40  # a pointer and an int object


class PromptSplitter:
    """Cuts a prompt where its pieces encode to the same ids apart as together."""

    def __init__(self, tokenizer: Tokenizer, control_tokens: Iterable[str]) -> None:
        """A tokenizer first splits at added tokens, and encodes what lies between by itself.

        So a piece may begin at any of them that is matched whatever surrounds it.
        """
        added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        self._added = frozenset(added)
        tails = {text[i:] for text in added for i in range(1, len(text))}
        heads = {text[:i] for text in added for i in range(1, len(text))}
        inner = "\0".join(text[1:] for text in added)
        self._cuts = frozenset(
            text
            for text in control_tokens
            if (token := added.get(text))
            and not (token.normalized or token.single_word or re.match(r"[\w\s]", text))
            and text not in heads
            and text not in inner
            and tails.isdisjoint(text[:i] for i in range(1, len(text)))
        )
        self._stripping = frozenset(text for text in self._cuts if added[text].lstrip)
        self._pattern = re.compile(f"({any_of(self._cuts)})")

    def cut(self, spans: Piece) -> list[Piece]:
        if any(span.trusted and span.text not in self._added for span in spans):
            spans = tuple(part for span in spans for part in self._parts(span))
        cuts, stripping = self._cuts, self._stripping
        starts = [i for i, span in enumerate(spans) if i and span.trusted and span.text in cuts]
        if stripping:  # A token that swallows the space before it must stay with that space.
            starts = [
                i
                for i in starts
                if spans[i].text not in stripping or spans[i - 1].text[-1:].strip()
            ]
        return [spans[start:end] for start, end in pairwise([0, *starts, len(spans)])]

    def _parts(self, span: Span) -> list[Span]:
        if not span.trusted or span.text in self._added:
            return [span]
        return [Span(part, trusted=True) for part in self._pattern.split(span.text) if part]


class TokenCache:
    """Holds two generations, and drops the older when the newer is full.

    Unlike an exact LRU, that needs no lock and no work on a hit.
    """

    def __init__(self, most_bytes: int) -> None:
        self._generation_bytes = most_bytes // 2
        self._newer: dict[Hashable, list[int]] = {}
        self._older: dict[Hashable, list[int]] = {}
        self._used = 0

    def encode(
        self, salt: str, pieces: list[Piece], encode: Callable[[list[Piece]], list[list[int]]]
    ) -> list[int]:
        known = self._newer.get
        found = [known((salt, piece)) for piece in pieces]
        missing = {piece: None for piece, ids in zip(pieces, found, strict=True) if ids is None}
        added = {p: ids for p in missing if (ids := self._older.get((salt, p))) is not None}
        unseen = [piece for piece in missing if piece not in added]
        added.update(zip(unseen, encode(unseen), strict=True))
        for piece, ids in added.items():
            self._keep(salt, piece, ids)
        joined: list[int] = []
        for piece, known_ids in zip(pieces, found, strict=True):
            joined += added[piece] if known_ids is None else known_ids
        return joined

    def _keep(self, salt: str, piece: Piece, ids: list[int]) -> None:
        texts = sum(_ENTRY_BYTES + span.text.__sizeof__() for span in piece)
        if (size := texts + len(salt) + _TOKEN_BYTES * len(ids)) > self._generation_bytes:
            return
        if self._used + size > self._generation_bytes:
            self._older, self._newer, self._used = self._newer, {}, 0
        self._newer[salt, piece] = ids
        self._used += size
